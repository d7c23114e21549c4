"""Lets torch.distributed.checkpoint load state that was saved in another shape or width."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, LoadPlan, ReadItem

from compiled_optim._torch.private import local_shard
from compiled_optim.compiler import codes
from compiled_optim.compiler.precision import ROUNDING_STEP
from compiled_optim.engine.storage.coded import Reader, coding_in, decoder, encode_into, parts_of
from compiled_optim.engine.storage.sharding import distribute_like, local_part

from .formats import VERSION_KEY
from .other_codes import format_1_decoder, format_1_keys

# The ends of the keys that a checkpoint may lack: the loading optimizer's own values hold then.
_DISPENSABLE = tuple(f".{key}" for key in (VERSION_KEY, ROUNDING_STEP, "state_bits", "precision"))


class LoadPlanner(DefaultLoadPlanner):
    """A planner for `torch.distributed.checkpoint.load` that converts state as it arrives.

        dcp.load(state, checkpoint_id=folder, planner=compiled_optim.LoadPlanner())

    torch's own planner demands the keys and shapes that the optimizer has now. This one also opens
    a folder that was saved with other `state_bits`, the 8-bit state of format 1, and state that one
    side keeps as a vector and the other in its weight's shape. Each rank converts only its own
    shards, but reads all of such a vector.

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
            if key.endswith(_DISPENSABLE):
                del live[key]
        for name in _names_of_state(live, saved):
            own = {key: live[key] for key in _keys_of(name) if isinstance(live.get(key), Tensor)}
            found = {key: saved[key] for key in _keys_of(name) if hasattr(saved.get(key), "size")}
            if not _are_complete(name, own, found):
                continue
            like, shape = next(iter(own.values())), next(iter(found.values())).size
            if like.shape == (shape.numel(),) != shape and type(like) is Tensor:
                like = own[name] = live[name] = like.view(shape)
            is_same = {k: t.shape for k, t in own.items()} == {k: f.size for k, f in found.items()}
            if is_same or shape not in (like.shape, (like.numel(),)):
                continue
            for key in own:
                del live[key]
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
                own = self._targets.pop(name)
                with torch.no_grad():
                    _fill(name, own, _reader(name, found, like=next(iter(own.values()))))


def _names_of_state(live: Mapping[str, Any], saved: Mapping[str, Any]) -> set[str]:
    """Whatever has codes on either side, or stands beside a parameter's count of steps."""
    coded = {key.removesuffix("_codes") for key in (*live, *saved) if key.endswith("_codes")}
    return coded | {
        key for key in live if key in saved and f"{key.rpartition('.')[0]}.step" in live
    }


def _keys_of(name: str) -> list[str]:
    """Those that it has in any layout. Whichever have the weight's shape come first."""
    return [name, *format_1_keys(name), *(codes.keys(name, power)[1] for power in codes.POWERS)]


def _are_complete(name: str, own: dict[str, Tensor], found: dict[str, Any]) -> bool:
    """If not, torch reports what is missing, or they are a quantised model's own codes."""
    is_ours = [*own] == [name] or (len(own) == 2 and coding_in(own, name) is not None)
    is_saved = [*found] == [name] or (len(found) == 2 and next(iter(found)) == f"{name}_codes")
    return is_ours and is_saved


def _room(like: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Memory on the host for a saved tensor, which is split over the ranks as `like` is."""
    if len(shape) != like.ndim:
        return torch.empty(shape, dtype=dtype, device="cpu")
    dims = zip(shape, like.shape, local_shard(like).shape, strict=True)
    local = [own if size == whole else size for size, whole, own in dims]
    return distribute_like(torch.empty(local, dtype=dtype, device="cpu"), like, shape)


def _reader(name: str, found: dict[str, Tensor], like: Tensor) -> Reader:
    first, *others = map(local_shard, found.values())
    if first.ndim != like.ndim:
        first = local_part(first.view(like.shape), like)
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
