"""What an average of the weights needs outside the kernels of `rules/observers.py`.

A kernel passes over a tensor without a gradient, so its average is updated here after each step.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch import fsdp, private
from compiled_optim.devices import widest_dtype
from compiled_optim.engine.engine import Engine
from compiled_optim.engine.storage.hypers import Group
from compiled_optim.rules.observers import caught_up

from .buffer_averages import BufferAverages, write

Groups = Sequence[Group]
State = Mapping[Tensor, Any]
# The first group's count of updates.
_COUNT = "ema_updates"


def is_kept(groups: Groups) -> bool:
    """Whether there is an average. Every step asks, so this looks only at the first group."""
    return bool(groups) and (_COUNT in groups[0] or "ema_decay" in groups[0])


def list_count(groups: Groups, state: State) -> None:
    """torch.distributed.checkpoint restores only the keys that the groups have.

    It takes a step to make them appear, but not if there is state already, as Adagrad's is.
    """
    if state and _first_decay(groups) is not None:
        groups[0].setdefault(_COUNT, 0)


class Averages:
    def __init__(self, buffers: BufferAverages) -> None:
        self.buffers = buffers
        # Whether the model holds the average for a while.
        self.is_lent = False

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

    def load(self, groups: Groups, state: State, buffers: list[Tensor | None]) -> None:
        """The state has been loaded. If its weights have no average yet, nor have the buffers.

        That is so after a partial load, which leaves what the loader's own step at lr 0 has made.
        """
        entries = (state.get(param, {}) for group in groups for param in group["params"])
        steps = [entry["weight_ema_step"] for entry in entries if "weight_ema_step" in entry]
        self.buffers.load([] if steps and not any(steps) else buffers)
        self.follow(groups)

    def follow(self, groups: Groups, engine: Engine | None = None) -> None:
        """Take up a changed decay and replaced buffers."""
        if not self.is_lent and (decay := _first_decay(groups)) is not None:
            own_share = None
            if engine is not None and engine.is_in_users_graph:
                own_share = partial(engine.cell_for_users_graph, _share, groups)
            self.buffers.prepare(decay, own_share)

    def update_buffers(self, groups: Groups, is_skipped: Tensor | None) -> None:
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
        self.follow(groups)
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


def update_idle(
    engine: Engine, groups: Groups, state: State, is_idle: Callable[[Tensor], bool]
) -> None:
    """Average the weights that a step has passed over. Done later, this would backdate an edit.

    The decay and the count are read where the kernels have them, so a graph's replays follow both.
    """
    for index, group in enumerate(groups):
        by_device = defaultdict(list)
        for param in filter(is_idle, group["params"]) if group.get("ema_decay") is not None else ():
            if "weight_ema" in state.get(param, ()):
                by_device[_local(param).device].append(param)
        if by_device and (now := engine.cell_of(_COUNT)) is not None:
            decay = engine.number_as_read("ema_decay", index, now.device)
            for params in by_device.values():
                _catch_up(params, state, _on(params[0], decay), _on(params[0], now))


@torch.no_grad()
def _catch_up(params: Sequence[Tensor], state: State, decay: Tensor, now: Tensor) -> None:
    """A skipped step has not moved the count on, and so changes nothing here."""
    steps = [state[param]["weight_ema_step"].view(()) for param in params]
    last = torch.stack(steps)
    shares = 1 - decay ** (now - last)
    for param, share in zip(params, shares, strict=True):
        average = _local(state[param]["weight_ema"])
        average.lerp_(_local(param).to(average.dtype), share)
    private.copy_each(steps, torch.where(last == 0, last, now).unbind())


def drop_copies(params: Sequence[Tensor]) -> None:
    """Call this around a change of weights outside a step: FSDP and autocast keep copies."""
    fsdp.drop_gathered(params)
    torch.clear_autocast_cache()


def _first_decay(groups: Groups) -> Any:
    return next((g["ema_decay"] for g in groups if g.get("ema_decay") is not None), None)


def _share(groups: Groups) -> Any:
    return 1 - (_first_decay(groups) or 0.0)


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
