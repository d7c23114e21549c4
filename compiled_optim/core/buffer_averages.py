"""The average of a model's buffers, such as BatchNorm's statistics, beside that of its weights."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compiled_optim._torch import buffers, private


class _Batch(NamedTuple):
    """Buffers of one device and precision, end to end. NaN stands for no average so far."""

    members: list[int]
    average: Tensor
    latest: Tensor
    pieces_of_latest: list[Tensor]


class BufferAverages:
    def __init__(self) -> None:
        # Where all of the model's buffers are, and those of them that get an average.
        self._places: list[buffers.BufferKey] = []
        self._floating: list[buffers.BufferKey] = []
        # For each of the latter: its average, and the shape and device that this is for.
        self._averages: list[Tensor | None] = []
        self._forms: list[Any] = []
        self._batches: list[_Batch] = []

    @property
    def in_use(self) -> bool:
        return bool(self._batches)

    def follow(self, model: nn.Module) -> None:
        places = buffers.saved_buffers(model)
        floating = [(held, name) for held, name in places if _is_floating(held[name])]
        if self._averages:
            _check_count(self._averages, floating)
        self._places = places
        self._floating = floating
        self._forms = []

    def prepare(self) -> None:
        """Give the averages memory that suits the buffers as they are now."""
        if not self._floating:
            return
        forms = [None if live is None else (live.shape, live.device) for live in self._live()]
        if forms != self._forms:
            with torch.inference_mode(False):
                self._lay_out()
            self._forms = forms

    def update(self, share_like: Callable[[Tensor], Tensor], is_skipped: Tensor | None) -> None:
        """`share_like` gives 1 − decay, with the dtype and the device of its argument."""
        live: list[Any] = self._live()
        for batch in self._batches:
            with torch.no_grad():
                private.copy_each(batch.pieces_of_latest, [live[i] for i in batch.members])
            new = batch.average.lerp(batch.latest, share_like(batch.average))
            # The first update is a copy, and a mask's infinities stay as they are.
            new = torch.where(new.isfinite(), new, batch.latest)
            if is_skipped is not None:
                new = torch.where(is_skipped.to(new.device), batch.average, new)
            batch.average.copy_(new)

    def averaged(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each buffer that has an average, and that."""
        for buffer, average in zip(self._live(), self._averages, strict=False):
            if buffer is not None and average is not None and average.shape == buffer.shape:
                average = average.to(buffer.device)
                yield buffer, torch.where(average.isnan(), buffer, average)

    def remember(self) -> list[tuple[buffers.BufferKey, Tensor, Tensor]]:
        """Each buffer with its place and a copy, for `restore`."""
        found = (((held, name), held.get(name)) for held, name in self._places)
        return [(place, b, b.detach().clone()) for place, b in found if type(b) is Tensor]

    @staticmethod
    def restore(remembered: Sequence[tuple[buffers.BufferKey, Tensor, Tensor]]) -> None:
        for (held, name), buffer, values in remembered:
            held[name] = buffer
            if buffer.shape == values.shape:
                write(buffer, values)
            else:  # a quantization observer resizes its own
                buffer.data = values

    def saved(self) -> list[Tensor | None]:
        return [None if each is None else each.to("cpu", copy=True) for each in self._averages]

    def check(self, saved: Any) -> None:
        if not isinstance(saved, list) or not all(s is None or type(s) is Tensor for s in saved):
            raise ValueError("its averages of buffers are not a list of tensors")
        if saved and self._floating:
            _check_count(saved, self._floating)

    def load(self, saved: list[Tensor | None]) -> None:
        """Into the same memory if that fits, so that a CUDA graph stays attached."""
        for batch in self._batches:
            batch.average.fill_(torch.nan)
        if self._batches and [*map(_shape, saved)] in ([], [*map(_shape, self._averages)]):
            for average, values in zip(self._averages, saved, strict=False):
                if average is not None and values is not None:
                    average.copy_(values)
        else:
            self._averages = [None if each is None else each.clone() for each in saved]
            self._forms, self._batches = [], []

    def _live(self) -> list[Tensor | None]:
        """`model.to` replaces buffers. Lazy, sharded and sparse ones have no average."""
        found = (held.get(name) for held, name in self._floating)
        return [b if type(b) is Tensor and b.layout == torch.strided else None for b in found]

    def _lay_out(self) -> None:
        live: list[Any] = self._live()
        alike = defaultdict(list)
        for index, buffer in enumerate(live):
            if buffer is not None:
                alike[buffer.device, torch.promote_types(buffer.dtype, torch.float32)].append(index)
        before, self._averages = self._averages, [None] * len(live)
        self._batches = []
        for (device, dtype), members in alike.items():
            sizes = [live[index].numel() for index in members]
            average = torch.full((sum(sizes),), torch.nan, dtype=dtype, device=device)
            latest, pieces = torch.empty_like(average), []
            for index, own, piece in zip(
                members, average.split(sizes), latest.split(sizes), strict=True
            ):
                self._averages[index] = own = own.view(live[index].shape)
                pieces.append(piece.view(own.shape))
                if before and (old := before[index]) is not None and old.shape == own.shape:
                    own.copy_(old)
            self._batches.append(_Batch(members, average, latest, pieces))

    def __getstate__(self) -> dict[str, Any]:
        # A pickle does not keep views together.
        return {"_places": self._places, "_floating": self._floating, "_averages": self.saved()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._places = state["_places"]
        self._floating = state["_floating"]
        self._averages = state["_averages"]
        self._forms, self._batches = [], []


def write(tensor: Tensor, values: Tensor) -> None:
    """Whatever the mode in which the tensor was made. An expanded one is constant, and stays."""
    if not any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)):
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(values)


def _is_floating(buffer: Tensor | None) -> bool:
    return buffer is not None and buffer.is_floating_point() and buffer.element_size() > 1


def _shape(tensor: Tensor | None) -> torch.Size | None:
    return None if tensor is None else tensor.shape


def _check_count(averages: Sequence[Any], floating: Sequence[Any]) -> None:
    if len(averages) != len(floating):
        raise ValueError(
            f"there are averages of {len(averages)} buffers, but the model has {len(floating)}"
        )
