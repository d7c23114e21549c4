"""What `ema_decay` needs outside the kernels, whose part is in `rules/observers.py`.

Kernels average the weights that they update. This does the same for a model's buffers and for
weights without a gradient, and lets the model hold the average for a while.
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
from compiled_optim.engine.groups import Group, float_or_tensor, params_in
from compiled_optim.engine.inputs import StepInputs
from compiled_optim.engine.storage.state import State
from compiled_optim.rules.observers import caught_up

from .buffer_averages import BufferAverages, write
from .clipping import SKIPPED_STEPS

Groups = Sequence[Group]
# The first group's count of updates.
_COUNT = "ema_updates"


def has_average(groups: Groups) -> bool:
    """Every step asks, so this looks only at the first group."""
    return bool(groups) and (_COUNT in groups[0] or "ema_decay" in groups[0])


def _has_no_gradient(param: Tensor) -> bool:
    return param.grad is None


class Averages:
    def __init__(self, buffers: BufferAverages | None = None) -> None:
        self.buffers = buffers or BufferAverages()
        # Whether the model holds the average, inside `ema_weights()`.
        self.is_swapped_in = False

    def prepare(self, groups: Groups) -> None:
        """Take up replaced buffers. This is the part of a step that no graph may repeat."""
        if has_average(groups) and not self.is_swapped_in and _first_decay(groups) is not None:
            self.buffers.prepare()

    def skips_before_step(self, engine: Engine) -> Tensor | None:
        """For `after_step`, since a skipped step must leave the buffers' averages alone too."""
        if not self.buffers.in_use:
            return None
        count = engine.outputs.by_name.get(SKIPPED_STEPS)
        return None if count is None else count.clone()

    def after_step(
        self,
        engine: Engine,
        inputs: StepInputs,
        skips_before: Tensor | None,
        is_idle: Callable[[Tensor], bool] = _has_no_gradient,
    ) -> None:
        if self.buffers.in_use and _first_decay(inputs.groups) is not None:
            is_skipped = None
            if (skips := engine.outputs.by_name.get(SKIPPED_STEPS)) is not None:
                is_skipped = skips != (0 if skips_before is None else skips_before.to(skips.device))
            self.buffers.update(partial(_share_like, engine, inputs.groups), is_skipped)
        _update_idle(engine, inputs.groups, inputs.state, is_idle)

    @contextmanager
    def swapped_in(self, groups: Groups, state: State) -> Iterator[None]:
        if self.is_swapped_in:
            yield
            return
        if _first_decay(groups) is None:
            raise RuntimeError("an average of the weights is kept only with ema_decay")
        params = params_in(groups)
        drop_copies(params)
        self.buffers.prepare()
        remembered_buffers = self.buffers.remember()
        originals = []
        try:
            self.is_swapped_in = True
            for param, average in _averaged_weights(groups, state):
                originals.append((param, _local(param).clone()))
                write(_local(param), average)
            for buffer, average in self.buffers.averaged():
                write(buffer, average)
            yield
        finally:
            drop_copies(params)
            for param, original in originals:
                write(_local(param), original)
            self.buffers.restore(remembered_buffers)
            self.is_swapped_in = False

    def refuse_if_swapped_in(self, what: str) -> None:
        if self.is_swapped_in:
            raise RuntimeError(f"{what} inside `with optimizer.ema_weights()` would be lost")

    def get_ready_to_save(self, groups: Groups, state: State) -> None:
        if self.is_swapped_in:
            raise RuntimeError(
                "a training checkpoint taken inside `with optimizer.ema_weights()` would resume "
                "from the average: save the optimizer and its model outside the block, and inside "
                "it only the model that you want to use"
            )
        # torch.distributed.checkpoint restores only the keys that the groups have. It takes a step
        # to make them appear, but not if there is state already, as Adagrad's is.
        if state and _first_decay(groups) is not None:
            groups[0].setdefault(_COUNT, 0)
        self.prepare(groups)

    def add_to_checkpoint(self, saved_groups: Groups) -> None:
        """The buffers' averages go with the count, as a tuple.

        torch.distributed.checkpoint demands every key of the live optimizer, so a key of their own
        would shut out checkpoints that have none.
        """
        if saved_groups and _COUNT in saved_groups[0] and (buffers := self.buffers.saved()):
            saved_groups[0][_COUNT] = (saved_groups[0][_COUNT], buffers)

    def split_checkpoint(
        self, checkpoint: Mapping[str, Any]
    ) -> tuple[Mapping[str, Any], list[Any]]:
        """The checkpoint without the buffers' averages, and those."""
        first, *others = checkpoint["param_groups"] or [{}]
        if not isinstance(first.get(_COUNT), tuple | list):
            return checkpoint, []
        count, buffers = first[_COUNT]
        self.buffers.check(buffers)
        return {**checkpoint, "param_groups": [{**first, _COUNT: count}, *others]}, buffers

    def load(self, groups: Groups, state: State, buffers: list[Tensor | None]) -> None:
        """The state has been loaded. If its weights have no average yet, nor have the buffers.

        That is so after a partial load, which leaves what the loader's own step at lr 0 has made.
        """
        entries = (state.get(param, {}) for param in params_in(groups))
        steps = [entry["weight_ema_step"] for entry in entries if "weight_ema_step" in entry]
        with torch.inference_mode(False):
            self.buffers.load([] if steps and not any(steps) else buffers)
        if _first_decay(groups) is not None:
            self.buffers.prepare()


def _averaged_weights(groups: Groups, state: State) -> Iterator[tuple[Tensor, Tensor]]:
    now = groups[0].get(_COUNT, 0)
    for group in groups:
        if group.get("ema_decay") is None:
            continue
        for param in group["params"]:
            if "weight_ema" in state.get(param, ()):
                yield param, _average(param, state[param], group["ema_decay"], now)


def _update_idle(
    engine: Engine, groups: Groups, state: State, is_idle: Callable[[Tensor], bool]
) -> None:
    """Average the weights that a step has passed over. Done later, this would backdate an edit.

    The decay and the count are read where the kernels have them, so a graph's replays follow both.
    """
    for index, group in enumerate(groups):
        if group.get("ema_decay") is None:
            continue
        by_device = defaultdict(list)
        for param in filter(is_idle, group["params"]):
            if "weight_ema" in state.get(param, ()):
                by_device[_local(param).device].append(param)
        if by_device and (now := engine.group_state_cell(_COUNT)) is not None:
            decay = engine.hyperparameter_cell("ema_decay", index, now.device)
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


def _share(groups: Groups) -> float | Tensor | None:
    """How much of the latest value an update takes."""
    decay = float_or_tensor(_first_decay(groups))
    return None if decay is None else 1 - decay


def _share_like(engine: Engine, groups: Groups, like: Tensor) -> Tensor:
    """The same on the device of `like`, where a graph's replays find it up to date."""
    share = _share(groups)
    if isinstance(share, Tensor):
        return share.detach().reshape(()).to(like)
    assert share is not None
    return engine.scalar("share of buffers", _share, share, like)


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
