"""What an average of the weights needs outside the kernels of `rules/observers.py`.

A kernel passes over a tensor without a gradient, whose average catches up at its next one. If the
decay changes in between, it has to catch up first, at the old decay.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._torch import cuda, fsdp, private
from ..devices import widest_dtype
from ..rules.observers import caught_up
from ..runtime import Engine, Group
from .buffer_averages import BufferAverages, write

Groups = Sequence[Group]
State = Mapping[Tensor, Any]
# The first group's count of updates.
_COUNT = "ema_updates"


def is_kept(groups: Groups) -> bool:
    """Whether there is an average. Every step asks, so this looks only at the first group."""
    return bool(groups) and (_COUNT in groups[0] or "ema_decay" in groups[0])


class Averages:
    def __init__(self, buffers: BufferAverages) -> None:
        self.buffers = buffers
        # Whether the model holds the average for a while.
        self.is_lent = False
        # By a group's id, the decay of the steps that its tensors may have missed.
        self._decays: dict[int, Any] = {}
        # The ids of tensors that have ever missed a step, as a graph's replays may do again.
        self._idle: set[int] = set()
        # Those of which that is not known.
        self._unknown: set[int] = set()

    def refuse_if_lent(self, what: str) -> None:
        if self.is_lent:
            raise RuntimeError(f"{what} inside `with optimizer.ema_weights()` would be lost")

    def refuse_saving_if_lent(self) -> None:
        if self.is_lent:
            raise RuntimeError(
                "a training checkpoint taken inside `with optimizer.ema_weights()` would resume "
                "from the average: save the optimizer and its model outside the block, and inside "
                "it only the model that you want to use"
            )

    def restart(self, groups: Groups, state: State) -> None:
        """The state has come from elsewhere."""
        self.doubt(groups)
        for group in groups:
            self._hold(group)
        self.follow(groups, state)

    def doubt(self, groups: Groups) -> None:
        self._unknown = {id(param) for group in groups for param in group["params"]}

    def note_idle(self, groups: Groups) -> None:
        self._idle.update([id(p) for group in groups for p in group["params"] if p.grad is None])

    def follow(self, groups: Groups, state: State, engine: Engine | None = None) -> None:
        """Let each group's decay, which may have changed, count from now on."""
        if self.is_lent:
            return
        for group in groups:
            decay, before = group.get("ema_decay"), self._decays.get(id(group))
            if isinstance(decay, Tensor) or isinstance(before, Tensor) or decay != before:
                if before is not None:
                    cell = engine.cell_of(_COUNT) if engine and cuda.is_any_capturing() else None
                    now = groups[0].get(_COUNT, 0) if cell is None else cell
                    self._catch_up(group, state, before, now)
                self._hold(group)
        if (decay := _first_decay(groups)) is not None:
            self.buffers.prepare(decay)

    def after_step(self, groups: Groups, state: State, is_skipped: Tensor | None) -> None:
        if not self._decays:
            self.follow(groups, state)
        if _first_decay(groups) is not None:
            self.buffers.update(is_skipped)

    @contextmanager
    def lent(self, groups: Groups, state: State) -> Iterator[None]:
        if self.is_lent:
            yield
            return
        if _first_decay(groups) is None:
            raise RuntimeError("an average of the weights is kept only with ema_decay")
        params = [param for group in groups for param in group["params"]]
        drop_copies(params)
        self.follow(groups, state)
        remembered, originals = self.buffers.remember(), []
        try:
            self.is_lent = True
            for group in (group for group in groups if group.get("ema_decay") is not None):
                for param in (p for p in group["params"] if "weight_ema" in state.get(p, ())):
                    originals.append((param, _local(param).clone()))
                    now = groups[0].get(_COUNT, 0)
                    write(_local(param), _average(param, state[param], group["ema_decay"], now))
            for buffer, average in self.buffers.averaged():
                write(buffer, average)
            yield
        finally:
            drop_copies(params)
            for param, original in originals:
                write(_local(param), original)
            self.buffers.restore(remembered)
            self.is_lent = False

    def add_to(self, saved_groups: Groups) -> None:
        """The buffers' averages go with the count, as a tuple.

        torch.distributed.checkpoint demands every key of the live optimizer, so a key of their own
        would shut out checkpoints that have none.
        """
        if saved_groups and _COUNT in saved_groups[0] and (buffers := self.buffers.saved()):
            saved_groups[0][_COUNT] = (saved_groups[0][_COUNT], buffers)

    def take_from(self, checkpoint: Mapping[str, Any]) -> tuple[Mapping[str, Any], list[Any]]:
        """The checkpoint without the buffers' averages, and those."""
        first, *others = checkpoint["param_groups"] or [{}]
        if not isinstance(first.get(_COUNT), tuple | list):
            return checkpoint, []
        count, buffers = first[_COUNT]
        self.buffers.check(buffers)
        return {**checkpoint, "param_groups": [{**first, _COUNT: count}, *others]}, buffers

    def _hold(self, group: Group) -> None:
        decay, before = group.get("ema_decay"), self._decays.get(id(group))
        if isinstance(decay, Tensor) and isinstance(before, Tensor):
            before.copy_(decay.detach().reshape(()))
        elif isinstance(decay, Tensor):
            with torch.inference_mode(False):
                self._decays[id(group)] = decay.detach().reshape(()).clone()
        elif decay is None:
            self._decays.pop(id(group), None)
        else:
            self._decays[id(group)] = float(decay)

    def _catch_up(self, group: Group, state: State, decay: Any, now: Any) -> None:
        for param in group["params"]:
            is_behind = id(param) in self._idle or id(param) in self._unknown
            if is_behind and "weight_ema" in (entry := state.get(param, {})):
                write(_local(entry["weight_ema"]), _average(param, entry, decay, now))
                write(entry["weight_ema_step"], _on(param, now))
            self._unknown.discard(id(param))


def drop_copies(params: Sequence[Tensor]) -> None:
    """Call this around a change of weights outside a step: FSDP and autocast keep copies."""
    fsdp.drop_gathered(params)
    torch.clear_autocast_cache()


def _first_decay(groups: Groups) -> Any:
    return next((g["ema_decay"] for g in groups if g.get("ema_decay") is not None), None)


def _local(tensor: Tensor) -> Tensor:
    return private.local_shard(tensor).detach()


def _average(param: Tensor, entry: Mapping[str, Any], decay: Any, now: Any) -> Tensor:
    weight = _local(param)
    average = _local(entry["weight_ema"]).to(weight.device)
    numbers = (_on(param, number) for number in (decay, entry["weight_ema_step"], now))
    return caught_up(average, weight.to(average.dtype), *numbers)


def _on(param: Tensor, number: Any) -> Tensor:
    device = private.local_shard(param).device
    if isinstance(number, Tensor):
        return number.detach().to(device, widest_dtype(device)).reshape(())
    return torch.full((), float(number), dtype=widest_dtype(device), device=device)
