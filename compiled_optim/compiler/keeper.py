"""A rule's state while it is recorded: what the rule declares, and how that is really stored."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import blocks, codes, markers, noise
from .codes import Coding
from .mistakes import Line, at, current_line
from .operands import GRAD, PARAM_INDEX, POSITION, WEIGHT, Ref, Role, hyper_ref
from .precision import ROUNDING_STEP, compute_dtype, round_at_random
from .scopes import lies_within
from .states import BLOCK, WIDE, StateSpec
from .terms import terms_of
from .tracing import as_computed, is_symbol, node_of, sources_of, unit_of

if TYPE_CHECKING:
    from .recorder import Recorder

# A smaller tensor's state is not narrowed. A matrix gets codes earlier, as an adapter is made of
# thin ones. A shorter block is not worth its scale.
NARROW_FROM, CODED_FROM, BLOCK_FROM = 4096, 256, 4


@dataclass
class _Declared:
    # The arguments of its declaration, which any repetition must have too.
    signature: tuple[Any, ...]
    line: Line
    unit: str
    old: Tensor
    new: Tensor | None = None
    is_constant: bool = False
    # Whether it has been declared again since it was stored.
    is_reopened: bool = False


class Keeper:
    """`codings` are those that `chosen_codings` has found in an earlier run of the same rule."""

    def __init__(self, x: "Recorder", codings: Mapping[str, Coding]) -> None:
        self._x, self._codings = x, codings
        self.precision = "native"
        # What lies in `optimizer.state` or the groups, and the state that is in codes.
        self.specs: dict[str, StateSpec] = {}
        self.coded: dict[str, Coding] = {}
        self._codable: list[str] = []
        self._declared: dict[str, _Declared] = {}
        self._stored: dict[str, Tensor] = {}
        self._is_narrowed = False

    def declare(
        self, name: str, per: str, initial: Any, dtype: torch.dtype | None, is_count: bool = False
    ) -> Tensor:
        is_traced = is_symbol(initial)
        signature = (per, "traced" if is_traced else initial, dtype, is_count)
        if known := self._declared.get(name):
            # A bare `x.state(name, per)` only reads it again.
            if signature not in (known.signature, (known.signature[0], 0, None, False)):
                raise ValueError(self._clash(name))
            known.is_reopened = known.new is not None
            return known.old
        if name in self.specs and self.specs[name].shape is not None:
            raise ValueError(at(f"the rule has two states named {name!r}"))
        if not isinstance(initial, Real) and (not is_traced or per in WIDE):
            raise TypeError(at(f"the state {name!r} must start at a number, not {initial!r}"))

        x = self._x
        unit = per if per == "element" else "tensor" if per in WIDE else x.unit(per)
        per = "tensor" if unit == "tensor" and per not in WIDE else per
        spec = StateSpec(per, unit, dtype or self._usual_dtype(per, is_count), 0.0, is_count)
        spec = spec if is_traced else replace(spec, initial=initial)
        if per == "element" and dtype is None:
            old = self._declare_elements(name, spec, initial)
        else:
            old = self.add(name, spec)
        known = self._declared[name] = _Declared(signature, current_line(), unit, old)
        if is_traced:
            self._check_unit(name, initial)
            known.old, known.is_constant = torch.where(self.is_fresh(name), initial, old), True
        return known.old

    def store(self, name: str, value: Any) -> None:
        if (known := self._declared.get(name)) is None:
            message = f"the rule stores {name!r} without declaring it by x.state({name!r})"
            raise ValueError(at(message))
        if known.is_reopened:
            raise ValueError(self._clash(name))
        if not is_symbol(value):
            raise TypeError(at(f"a rule must store a tensor in {name!r}, not {value!r}"))
        self._check_unit(name, value)
        known.new = value

    def count(self, name: str, per: str) -> Tensor:
        new = self.declare(name, per, 0.0, None, is_count=True) + 1
        self._declared[name].new = new
        return new

    def is_fresh(self, name: str, writes: Tensor | None = None) -> Tensor:
        flag, coding = f"{name}_written", self.coded.get(name)
        key = codes.keys(name, coding.power)[0] if coding else name
        spec = StateSpec("tensor", "tensor", self._x.widest, implied_by=key, optional=True)
        written = self.add(flag, spec)
        now = torch.ones_like(written)
        self._stored[flag] = now if writes is None else torch.where(writes, now, written)
        return written == 0

    def resolution(self, name: str) -> float:
        if name in self.coded:
            return self.coded[name].resolution
        dtype = self.specs[name].dtype
        return 0.0 if dtype == compute_dtype(dtype) else torch.finfo(dtype).eps

    def add(self, key: str, spec: StateSpec) -> Tensor:
        """Keep `key` as `spec` says, and return its old value as it is stored."""
        self.specs[key] = spec
        return self.old(key)

    def old(self, key: str) -> Tensor:
        spec = self.specs[key]
        ref = hyper_ref(key) if spec.per in WIDE else Ref(Role.STATE, key, spec.unit)
        return self._x.leaf(ref, spec.dtype)

    def put(self, key: str, value: Tensor) -> None:
        spec = self.specs[key]
        self._stored[key] = self.rounded(value, spec.dtype) if spec.is_rounded_at_random else value

    def rounded(self, value: Tensor, dtype: torch.dtype) -> Tensor:
        return round_at_random(value, dtype, self.noise)

    def finish(self) -> dict[str, Tensor]:
        """The new value of each key, as it is stored."""
        for name, known in self._declared.items():
            if known.new is None and not known.is_constant:
                message = f"the state {name!r} is declared, and never stored by x.store"
                raise ValueError(at(message, known.line))
            new = known.old if known.new is None else known.new
            if name not in self.coded:
                self.put(name, new)
                continue
            new = new if unit_of(new) == "element" else new * torch.ones_like(known.old)
            coding, new = self.coded[name], blocks.held(new)
            scale = codes.scale_for(blocks.largest(codes.magnitude(new)))
            inverse = blocks.spread(codes.inverse(scale), new)
            code = codes.encode(new, inverse, self.noise * 2**-16, coding)
            self._stored.update(zip(codes.keys(name, coding.power), (code, scale), strict=True))
        return self._stored

    def key_for_draw(self, draw: int) -> Tensor:
        """For a rule's own noise: an int32 for each tensor, step and number of a `draw`.

        No value goes into it, so it is equal on all ranks, and in eager and compiled steps.
        """
        return noise.key_of(self._stream, self._own_count, -1 - draw)

    @cached_property
    def noise(self) -> Tensor:
        """16 random bits for each element, by which its weight and state are rounded."""
        key = noise.key_of(self._stream, *self._counts())
        if self.precision == "stochastic":
            weights = self._fingerprint(WEIGHT)
            inputs = noise.key_of(key, self._fingerprint(GRAD))
            spec = StateSpec("tensor", "tensor", torch.int32)
            old = noise.History(*(self.add(name, spec) for name in noise.HISTORY_KEYS))
            history = old.after(weights, inputs)
            self._stored.update(zip(noise.HISTORY_KEYS, history, strict=True))
            key = noise.key_of(inputs, weights, history.repeats)
        return noise.rounding_bits(key, self._x.leaf(POSITION, torch.int32))

    @cached_property
    def _stream(self) -> Tensor:
        x = self._x
        place = x.leaf(PARAM_INDEX)
        return noise.key_of(x.hyper("seed") if x.has("seed") else torch.zeros_like(place), place)

    def _counts(self) -> list[Tensor]:
        """Only a keyword adds a key to the state: torch.distributed.checkpoint demands them all."""
        if self._is_narrowed or self.precision == "master24":
            return [self._own_count]
        return [self.old(name) for name, spec in self.specs.items() if spec.is_count][:1]

    @cached_property
    def _own_count(self) -> Tensor:
        spec = StateSpec("tensor", "tensor", self._x.widest, optional=True)
        self._stored[ROUNDING_STEP] = _advanced(self.add(ROUNDING_STEP, spec))
        return self._stored[ROUNDING_STEP]

    def _fingerprint(self, ref: Ref) -> Tensor:
        x = self._x
        terms = noise.fingerprint_terms(x.leaf(ref), x.leaf(POSITION, torch.int32))
        return x.mark(markers.reduction, terms, "tensor", noise.SAMPLE).int()

    def _usual_dtype(self, per: str, is_count: bool) -> torch.dtype:
        if per == "tensor" or per in WIDE:
            return torch.float32 if is_count and per == "tensor" else self._x.widest
        is_native = per == "element" and self.precision in ("native", "stochastic")
        return self._x.dtype if is_native else compute_dtype(self._x.dtype)

    def _declare_elements(self, name: str, spec: StateSpec, initial: Any) -> Tensor:
        x, is_like_weight = self._x, is_symbol(initial) and unit_of(initial) == "element"
        bits = x.option("state_bits")
        if bits == 32:
            dtype = compute_dtype(x.dtype) if is_like_weight else torch.float32
            return self.add(name, replace(spec, dtype=dtype))
        if coding := self._codings.get(name):
            return self._declare_codes(name, spec, coding)
        if bits == 8 and not is_like_weight:
            self._codable.append(name)
        if bits is not None and not is_like_weight and self._has(0, NARROW_FROM):
            self._is_narrowed = True
            spec = replace(spec, dtype=torch.bfloat16, is_rounded_at_random=True)
        elif self.precision == "stochastic":
            # A squared gradient needs float32's range, and a copy of the weight its digits.
            is_copy = is_like_weight and sources_of(initial) & {WEIGHT, GRAD} == {WEIGHT}
            dtype = x.dtype if is_copy else torch.bfloat16
            spec = replace(spec, dtype=dtype, is_rounded_at_random=True)
        return self.add(name, spec)

    def _declare_codes(self, name: str, spec: StateSpec, coding: Coding) -> Tensor:
        self.coded[name], self._is_narrowed = coding, True
        self._x.unit("row" if coding.block == "row_block" else "slice")
        key, scale_key = codes.keys(name, coding.power)
        first_code, first_scale = codes.constant(spec.initial, coding)
        code = self.add(key, replace(spec, dtype=torch.int8, initial=first_code))
        scale = self.add(scale_key, StateSpec(coding.block, "block", torch.int8, first_scale))
        factor = blocks.spread(codes.factor(scale, coding.power), code)
        return as_computed(codes.decode(code, factor, coding.power), compute_dtype(self._x.dtype))

    def chosen_codings(self) -> dict[str, Coding]:
        """For `state_bits=8`. They depend on all that the rule does, so it must then run again."""
        if not self._codable or (block := self._block()) is None:
            return {}
        old, chosen = {node_of(known.old) for known in self._declared.values()}, {}
        # Plain torch functions cannot rewrite codes.
        for name in (name for name in self._codable if name not in self._x.callouts.stored):
            new = self._declared[name].new
            terms = set() if new is None else terms_of(node_of(new), old)
            # A momentum may fade to nothing. A square's floor keeps its root above that noise.
            least = 0 if terms == {"gradient"} else 1
            chosen[name] = Coding(block, 8, 2) if "square" in terms else Coding(block, 4, least)
        return chosen

    def _block(self) -> str | None:
        """Blocks follow the shape, so scales shard as weights do."""
        x = self._x
        if x.ndim < 2 or x.is_complex or not self._has(0, CODED_FROM):
            return None
        # A block cannot span rows that the rule tells apart.
        has_rows = x.ndim > 2 and not x.units <= {"slice", "column"}
        if x.ndim == 3 and (has_rows or self._has(-1, BLOCK)):
            return "row_block" if self._has(-1, BLOCK_FROM) else None
        if has_rows or not self._has(1, BLOCK_FROM):
            return None
        return "channel_block" if x.ask("shape", "channels last") else "slice_block"

    def _has(self, dim: int, count: int) -> bool:
        """Whether the dimensions from `dim` on hold as many elements."""
        return bool(self._x.ask("shape", "at least", dim, None, count))

    def _check_unit(self, name: str, value: Any) -> None:
        known = self._declared[name]
        per, unit = known.signature[0], unit_of(value)
        if not lies_within(known.unit, unit):
            raise TypeError(at(f"{name!r} is kept per {per}, but gets one per {unit}"))
        if per in WIDE and not node_of(value).meta["wide"]:
            message = f"{name!r} is kept per {per}, but differs by tensor: use x.sum_over_tensors"
            raise TypeError(at(message))

    def _clash(self, name: str) -> str:
        first = at("The first is here:", self._declared[name].line)
        return (
            f"{at(f'the rule has two states named {name!r}; `chain` keeps names apart')}\n{first}"
        )


def _advanced(count: Tensor) -> Tensor:
    """It starts over where a float32 would stop counting."""
    return torch.where(count < 2**24, count, 0.0) + 1
