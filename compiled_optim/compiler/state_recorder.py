"""Records the state that a rule declares, with the decoding and rounding that storing it needs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from . import blocks, codes, markers, noise
from .codes import Coding
from .mistakes import Line, at, current_line
from .operands import GRAD, PARAM_INDEX, POSITION, WEIGHT, Ref, Role, hyper_ref
from .precision import ROUNDING_STEP, compute_dtype, round_at_random
from .scopes import lies_within
from .states import BLOCK, WIDE, StateSpec
from .step_graph import StepGraph
from .terms import terms_of
from .tracing import as_computed, is_symbol, node_of, sources_of, unit_of

# The state of a tensor with fewer elements is not narrowed.
NARROW_FROM = 4096
# A matrix gets 8-bit codes from this size already, because adapters are made of thin matrices.
CODED_FROM = 256
# A shorter block is not worth its scale.
BLOCK_FROM = 4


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


class StateRecorder:
    """Maps the names that a rule declares to the keys that `optimizer.state` really has.

    Args:
        graph: The graph that is being recorded.
        codings: What `chosen_codings` has returned in an earlier recording of the same rule.
    """

    def __init__(self, graph: StepGraph, codings: Mapping[str, Coding]) -> None:
        self._graph = graph
        self._codings = codings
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

        if per == "element":
            unit = "element"
        elif per in WIDE:
            unit = "tensor"
        else:
            unit = self._graph.use_unit(per)
            if unit == "tensor":
                per = "tensor"
        spec = StateSpec(per, unit, dtype or self._usual_dtype(per, is_count), is_count=is_count)
        if not is_traced:
            spec = replace(spec, initial=initial)
        if per == "element" and dtype is None:
            old = self._declare_elements(name, spec, initial)
        else:
            old = self.add(name, spec)
        known = self._declared[name] = _Declared(signature, current_line(), unit, old)
        if is_traced:
            self._check_unit(name, initial)
            known.old = torch.where(self.is_fresh(name), initial, old)
            known.is_constant = True
        return known.old

    def declare_shaped(self, name: str, spec: StateSpec) -> None:
        """Declare state with a shape of its own, which only matrix functions read and write."""
        if self.specs.setdefault(name, spec) != spec:
            raise ValueError(at(f"the rule has two states named {name!r}"))

    def is_per_element(self, name: str) -> bool:
        return name in self.coded or (name in self.specs and self.specs[name].per == "element")

    def make_optional(self, keys: Collection[str]) -> None:
        """Let a checkpoint from elsewhere lack these keys."""
        for key in keys:
            self.specs[key] = replace(self.specs[key], optional=True)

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
        flag = f"{name}_written"
        coding = self.coded.get(name)
        key = codes.keys(name, coding.power)[0] if coding else name
        spec = StateSpec("tensor", "tensor", self._graph.widest, implied_by=key, optional=True)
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
        return self._graph.leaf(ref, spec.dtype)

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
            if name in self.coded:
                self._put_codes(name, new, known.old)
            else:
                self.put(name, new)
        return self._stored

    def _put_codes(self, name: str, new: Tensor, old: Tensor) -> None:
        coding = self.coded[name]
        if unit_of(new) != "element":
            new = new * torch.ones_like(old)
        new = blocks.held(new)
        scale = codes.scale_for(blocks.largest(codes.magnitude(new)))
        inverse = blocks.spread(codes.inverse(scale), new)
        code_key, scale_key = codes.keys(name, coding.power)
        self._stored[code_key] = codes.encode(new, inverse, self.noise * 2**-16, coding)
        self._stored[scale_key] = scale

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
        return noise.rounding_bits(key, self._graph.leaf(POSITION, torch.int32))

    @cached_property
    def _stream(self) -> Tensor:
        """A hash of the group's seed and of the parameter's index."""
        graph = self._graph
        index = graph.leaf(PARAM_INDEX)
        seed = graph.hyper("seed") if graph.has("seed") else torch.zeros_like(index)
        return noise.key_of(seed, index)

    def _counts(self) -> list[Tensor]:
        """The count that moves the noise on, as a list that is empty if the rule has none.

        Only a keyword may add a count of our own to the state, because
        torch.distributed.checkpoint demands every key from a checkpoint.
        """
        if self._is_narrowed or self.precision == "master24":
            return [self._own_count]
        return [self.old(name) for name, spec in self.specs.items() if spec.is_count][:1]

    @cached_property
    def _own_count(self) -> Tensor:
        spec = StateSpec("tensor", "tensor", self._graph.widest, optional=True)
        self._stored[ROUNDING_STEP] = _advanced(self.add(ROUNDING_STEP, spec))
        return self._stored[ROUNDING_STEP]

    def _fingerprint(self, ref: Ref) -> Tensor:
        graph = self._graph
        terms = noise.fingerprint_terms(graph.leaf(ref), graph.leaf(POSITION, torch.int32))
        return graph.mark(markers.reduction, terms, "tensor", noise.SAMPLE).int()

    def _usual_dtype(self, per: str, is_count: bool) -> torch.dtype:
        if per == "tensor" or per in WIDE:
            return torch.float32 if is_count and per == "tensor" else self._graph.widest
        is_native = per == "element" and self.precision in ("native", "stochastic")
        return self._graph.dtype if is_native else compute_dtype(self._graph.dtype)

    def _declare_elements(self, name: str, spec: StateSpec, initial: Any) -> Tensor:
        is_like_weight = is_symbol(initial) and unit_of(initial) == "element"
        bits = self._graph.option("state_bits")
        if bits == 32:
            dtype = compute_dtype(self._graph.dtype) if is_like_weight else torch.float32
            return self.add(name, replace(spec, dtype=dtype))
        if coding := self._codings.get(name):
            return self._declare_codes(name, spec, coding)
        if bits == 8 and not is_like_weight:
            self._codable.append(name)
        if bits is not None and not is_like_weight and self._has_elements(0, NARROW_FROM):
            self._is_narrowed = True
            spec = replace(spec, dtype=torch.bfloat16, is_rounded_at_random=True)
        elif self.precision == "stochastic":
            # A squared gradient needs float32's range, and a copy of the weight its digits.
            is_copy = is_like_weight and sources_of(initial) & {WEIGHT, GRAD} == {WEIGHT}
            dtype = self._graph.dtype if is_copy else torch.bfloat16
            spec = replace(spec, dtype=dtype, is_rounded_at_random=True)
        return self.add(name, spec)

    def _declare_codes(self, name: str, spec: StateSpec, coding: Coding) -> Tensor:
        self.coded[name] = coding
        self._is_narrowed = True
        self._graph.use_unit("row" if coding.block == "row_block" else "slice")
        key, scale_key = codes.keys(name, coding.power)
        first_code, first_scale = codes.constant(spec.initial, coding)
        code = self.add(key, replace(spec, dtype=torch.int8, initial=first_code))
        scale = self.add(scale_key, StateSpec(coding.block, "block", torch.int8, first_scale))
        factor = blocks.spread(codes.factor(scale, coding.power), code)
        return as_computed(
            codes.decode(code, factor, coding.power), compute_dtype(self._graph.dtype)
        )

    def chosen_codings(self, uncodable: Collection[str]) -> dict[str, Coding]:
        """The 8-bit codes that suit each state, for `state_bits=8`.

        They depend on all that the rule does, so the rule must then be recorded again with them.
        """
        if not self._codable or (block := self._block()) is None:
            return {}
        old = {node_of(known.old) for known in self._declared.values()}
        chosen = {}
        for name in self._codable:
            if name in uncodable:
                continue
            new = self._declared[name].new
            terms = set() if new is None else terms_of(node_of(new), old)
            if "square" in terms:
                # This floor keeps the root of a square above the noise of a fading momentum.
                chosen[name] = Coding(block, power=8, least=2)
            elif terms == {"gradient"}:
                chosen[name] = Coding(block, power=4, least=0)  # a momentum may fade to nothing
            else:
                chosen[name] = Coding(block, power=4, least=1)
        return chosen

    def _block(self) -> str | None:
        """The kind of block, if any. Blocks follow the shape, so scales shard as weights do."""
        graph = self._graph
        if graph.ndim < 2 or graph.is_complex or not self._has_elements(0, CODED_FROM):
            return None
        # A block cannot span rows that the rule tells apart.
        has_rows = graph.ndim > 2 and not graph.units <= {"slice", "column"}
        if graph.ndim == 3 and (has_rows or self._has_elements(-1, BLOCK)):
            return "row_block" if self._has_elements(-1, BLOCK_FROM) else None
        if has_rows or not self._has_elements(1, BLOCK_FROM):
            return None
        return "channel_block" if graph.ask("shape", "channels last") else "slice_block"

    def _has_elements(self, dim: int, count: int) -> bool:
        """Whether the dimensions from `dim` on hold as many elements."""
        return bool(self._graph.ask("shape", "at least", dim, None, count))

    def _check_unit(self, name: str, value: Any) -> None:
        known = self._declared[name]
        per = known.signature[0]
        unit = unit_of(value)
        if not lies_within(known.unit, unit):
            raise TypeError(at(f"{name!r} is kept per {per}, but gets one per {unit}"))
        if per in WIDE and not node_of(value).meta["wide"]:
            message = f"{name!r} is kept per {per}, but differs by tensor: use x.sum_over_tensors"
            raise TypeError(at(message))

    def _clash(self, name: str) -> str:
        second = at(f"the rule has two states named {name!r}; `chain` keeps names apart")
        first = at("The first is here:", self._declared[name].line)
        return f"{second}\n{first}"


def _advanced(count: Tensor) -> Tensor:
    """The next count, which starts over where a float32 would stop counting."""
    return torch.where(count < 2**24, count, 0.0) + 1
