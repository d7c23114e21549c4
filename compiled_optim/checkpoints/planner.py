"""Lets torch.distributed.checkpoint load state that was saved in another layout or width."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, LoadPlan, ReadItem

from .._torch.private import local_shard
from ..compiler import codes
from ..compiler.precision import ROUNDING_STEP
from ..storage.coded import Reader, coding_in, decoder, encode_into, parts_of
from ..storage.sharding import distribute_like
from .formats import VERSION_KEY
from .other_codes import format_1_decoder, format_1_keys


class LoadPlanner(DefaultLoadPlanner):
    """A planner for `torch.distributed.checkpoint.load` that converts 8-bit state as it arrives.

        dcp.load(state, checkpoint_id=folder, planner=compiled_optim.LoadPlanner())

    torch's own planner demands the keys and shapes that the optimizer has now. This one also opens
    the 8-bit state of format 1, and a folder that was saved with other `state_bits`. Each rank
    converts only its own shards.

    Args:
        flatten_state_dict: As for torch's `DefaultLoadPlanner`: take nested state dicts.
        flatten_sharded_tensors: As there: take the nested shards of FSDP with tensor parallelism.
        allow_partial_load: As there: leave alone the keys that the checkpoint lacks.
    """

    def set_up_planner(
        self, state_dict: Any, metadata: Any = None, is_coordinator: bool = False
    ) -> None:
        super().set_up_planner(state_dict, metadata, is_coordinator)
        live, saved = self.state_dict, metadata.state_dict_metadata
        # By a state's name, the optimizer's own tensors; and the name for each key that is read.
        self._targets: dict[str, dict[str, Tensor]] = {}
        self._names: dict[str, str] = {}
        for key in live.keys() - saved.keys():
            if key.endswith((f".{VERSION_KEY}", f".{ROUNDING_STEP}")):
                del live[key]
        coded = {key for key in (*live, *saved) if key.endswith("_codes")}
        for name in (key.removesuffix("_codes") for key in coded):
            own = {key: live[key] for key in _keys_of(name) if isinstance(live.get(key), Tensor)}
            found = {key: saved[key] for key in _keys_of(name) if hasattr(saved.get(key), "size")}
            if _needs_converting(name, own, {key: each.size for key, each in found.items()}):
                like, *_ = [live.pop(key) for key in own]
                for key, each in found.items():
                    is_reused = key == f"{name}_codes" and key in own
                    live[key] = like if is_reused else _room(like, each.size, each.properties.dtype)
                    self._names[key] = name
                self._targets[name] = own

    def finish_plan(self, new_plan: LoadPlan) -> LoadPlan:
        self._awaited = Counter(self._names.get(item.dest_index.fqn) for item in new_plan.items)
        return super().finish_plan(new_plan)

    def commit_tensor(self, read_item: ReadItem, tensor: Tensor) -> None:
        if name := self._names.get(read_item.dest_index.fqn):
            self._awaited[name] -= 1
            if not self._awaited[name]:
                found = {
                    key: self.state_dict.pop(key) for key in _keys_of(name) if key in self._names
                }
                with torch.no_grad():
                    _fill(name, self._targets.pop(name), _reader(name, found))


def _keys_of(name: str) -> list[str]:
    """Those that it has in any layout. Whichever have the weight's shape come first."""
    return [name, *format_1_keys(name), *(codes.keys(name, power)[1] for power in codes.POWERS)]


def _needs_converting(name: str, own: dict[str, Tensor], found: dict[str, torch.Size]) -> bool:
    """Not what is incomplete, which torch reports, nor a quantised model's own codes."""
    is_ours = [*own] == [name] or (len(own) == 2 and coding_in(own, name) is not None)
    is_complete = [*found] == [name] or (len(found) == 2 and next(iter(found)) == f"{name}_codes")
    shapes = {key: tensor.shape for key, tensor in own.items()}
    if not (is_ours and is_complete) or shapes == found:
        return False
    return next(iter(shapes.values())) == next(iter(found.values()))


def _room(like: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Memory on the host for a saved tensor, which is split over the ranks as `like` is."""
    dims = zip(shape, like.shape, local_shard(like).shape, strict=True)
    local = [own if size == whole else size for size, whole, own in dims]
    return distribute_like(torch.empty(local, dtype=dtype, device="cpu"), like, shape)


def _reader(name: str, found: dict[str, Tensor]) -> Reader:
    first, *others = map(local_shard, found.values())
    if not others:
        return first.__getitem__
    coding, scales = coding_in(found, name), others[0].to(first.device)
    return decoder(first, scales, coding) if coding else format_1_decoder(first, scales)


def _fill(name: str, own: dict[str, Tensor], read: Reader) -> None:
    first, *others = map(local_shard, own.values())
    if coding := coding_in(own, name):
        encode_into(first, others[0], coding, read)
    else:
        for part in parts_of(first):
            first[part] = read(part)
