"""Gets Inductor's code for a function from torch.compile. Only the worker imports this.

It teaches Inductor two operations, `load` and `store`, on memory with any strides. `as_strided`
would do that too, but with guards on the strides, and with a copy for each store.
"""

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import sympy
import torch
from torch import Tensor, _dynamo
from torch._functorch import config as aot_config
from torch._inductor import ir
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.graph import GraphLowering
from torch._inductor.lowering import register_lowering
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from .inductor_wrapper import WrapperWritten, parse_wrapper

# Every argument is as long as an address space, so no length is passed.
_EVERYTHING = 2**48
_OPTIONS: dict[str, Any] = {
    # Choices made by timing would let two runs, or two ranks, sum in different orders.
    "deterministic": True,
    "split_reductions": False,
    "max_autotune": False,
    # Its key leaves out the vector width. The kernel store takes its place.
    "fx_graph_cache": False,
    "cpp_wrapper": False,
    "graph_partition": False,
    "size_asserts": False,
    "alignment_asserts": False,
    "assert_indirect_indexing": False,
    "compile_threads": 1,
    # These find nothing in elementwise code, and take seconds to set up.
    "pattern_matcher": False,
    "use_pre_grad_passes": False,
    "use_joint_graph_passes": False,
    # The threads share out the tiles.
    "cpp.threads": 1,
    # Inductor would keep a long expression's parts in whole tensors between separate loops.
    **{f"realize_{limit}_threshold": 1000 for limit in ("reads", "opcount", "acc_reads")},
    "max_fusion_size": 1000,
    "cpp.max_horizontal_fusion_size": 1000,
    "aggressive_fusion": True,
    "score_fusion_memory_threshold": 0,
}

_library = torch.library.Library("compiled_optim", "DEF")
_library.define("load(Tensor memory, SymInt[] strides, SymInt[] shape) -> Tensor")
_library.define("store(Tensor(a!) memory, SymInt[] strides, Tensor value) -> ()")
torch.library.register_fake("compiled_optim::load", lambda *a: a[0].new_empty(a[-1]), lib=_library)
torch.library.register_fake("compiled_optim::store", lambda *_: None, lib=_library)
_library.define("hold(Tensor value) -> Tensor")
torch.library.register_fake("compiled_optim::hold", torch.empty_like, lib=_library)
hold = torch.ops.compiled_optim.hold
load, store = torch.ops.compiled_optim.load, torch.ops.compiled_optim.store


def _indexer(strides: Sequence[Any]) -> Callable[..., Any]:
    return lambda at: [sympy.Add(*(i * stride for i, stride in zip(at, strides, strict=True)))]


@register_lowering(load, type_promotion_kind=None)
def _lower_load(memory: Any, strides: Sequence[Any], shape: Sequence[Any]) -> Any:
    index, read = _indexer(strides), memory.make_loader()
    return ir.Pointwise.create(
        device=memory.get_device(),
        dtype=memory.get_dtype(),
        inner_fn=lambda at: read(index(at)),
        ranges=shape,
    )


@register_lowering(store, type_promotion_kind=None)
def _lower_store(memory: Any, strides: Sequence[Any], value: Any) -> None:
    scatter = ir.Scatter(
        device=memory.get_device(),
        dtype=memory.get_dtype(),
        inner_fn=value.make_loader(),
        ranges=value.get_size(),
        output_indexer=_indexer(strides),
    )
    layout = ir.MutationLayoutSHOULDREMOVE(memory)
    buffer = ir.ComputedBuffer(name=None, layout=layout, data=scatter)
    buffer.name = V.graph.register_buffer(buffer)
    V.graph.register_operation(buffer)


@register_lowering(hold, type_promotion_kind=None)
def _lower_hold(value: Any) -> Any:
    value.realize()
    return value


def _remembering(make_loader: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor expands a value anew at each use, which takes exponential time in a hash."""

    def make_remembering_loader(self: Any) -> Callable[..., Any]:
        expand, last = make_loader(self), self.__dict__.setdefault("last_expansion", [None] * 3)

        def load_once(index: Sequence[Any]) -> Any:
            handler, place = V.get_ops_handler(), tuple(index)
            if last[0] is not handler or last[1] != place:
                last[:] = handler, place, expand(index)
            return last[2]

        return load_once

    return make_remembering_loader


ir.Pointwise.make_loader = _remembering(ir.Pointwise.make_loader)  # type: ignore[method-assign]


class Generated(NamedTuple):
    # The C++ or Triton source of each kernel.
    kernels: dict[str, str]
    # The kernels to call, each with expressions of the pointers, sizes and temporaries.
    calls: list[tuple[str, list[str]]]
    # An expression for each one's number of elements, and its dtype.
    temporaries: dict[str, tuple[str, torch.dtype]]


def generate(
    function: Callable[..., None],
    pointers: Sequence[tuple[str, torch.dtype]],
    sizes: Mapping[str, tuple[int, int]],
    device: torch.device,
    *,
    vectorise: bool = True,
    declares_aliases: bool = False,
) -> Generated:
    """Compile `function(*pointers, *sizes)`, where a size is the length of an unused vector.

    `sizes` gives each one's typical and largest value. Of two pointers with one name, the first
    reads what the second writes. Inductor is told of that only if the function cannot be one
    loop, for it then keeps whole temporaries.
    """
    mode, dtypes = FakeTensorMode(), [dtype for _, dtype in pointers]
    writers = {name: index for index, (name, _) in enumerate(pointers)}
    aliases = {i: writers[name] for i, (name, _) in enumerate(pointers) if writers[name] != i}
    lengths = [(_EVERYTHING, dtype) for dtype in dtypes]
    lengths += [(typical, torch.uint8) for typical, _ in sizes.values()]
    examples = [
        FakeTensor(mode, torch.empty(length, dtype=dtype, device="meta"), device)
        for length, dtype in lengths
    ]
    if declares_aliases:
        examples = [examples[aliases.get(index, index)] for index in range(len(examples))]
    for example in examples[len(dtypes) :]:
        _dynamo.mark_dynamic(example, 0)
    names = {typical: name for name, (typical, _) in sizes.items()}
    places = {id(example): index for index, example in enumerate(examples[: len(dtypes)])}
    order: list[int | str | None] = []
    written: list[tuple[str, Any]] = []

    def write_only(graph: Any) -> None:
        written.append((graph.codegen()[0].value, graph))
        raise WrapperWritten

    def lower(aten: torch.fx.GraphModule, inputs: Any, **keywords: Any) -> Any:
        if aten.graph.output_node().all_input_nodes or len(inputs) != len(order):
            raise RuntimeError("AOTAutograd has moved a part of the kernel into its wrappers")
        with mock.patch.object(GraphLowering, "compile_to_module", write_only):
            return compile_fx_inner(aten, inputs, **keywords)

    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        order.extend(
            places.get(id(item)) if isinstance(item, Tensor) else names[item.node.hint]
            for item in inputs
        )
        return compile_fx(
            graph, inputs, lower, _OPTIONS | {"cpp.simdlen": None if vectorise else 1}
        )

    _dynamo.reset()
    try:
        with torch.no_grad(), aot_config.patch(enable_autograd_cache=False):
            torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(*examples)
    except Exception:
        if not written:
            raise
    if not written:
        raise RuntimeError("torch.compile is switched off, as by TORCHDYNAMO_DISABLE")
    ((source, graph),) = written
    _account_for_guards(graph, order, sizes)
    arguments = dict(zip(order, graph.graph_input_names, strict=True))
    hidden = {
        arguments.get(read): arguments[to] for read, to in aliases.items() if not declares_aliases
    }
    if _reads_after_writing(graph, hidden):
        return generate(
            function, pointers, sizes, device, vectorise=vectorise, declares_aliases=True
        )
    return _take_apart(source, [pointers[at][0] if isinstance(at, int) else at for at in order])


def _account_for_guards(
    graph: Any, order: Sequence[Any], sizes: Mapping[str, tuple[int, int]]
) -> None:
    """Kernels are called without Dynamo, so each guard must hold at every size that they meet."""
    limits = {
        graph.graph_inputs[name]: (2, *sizes[size])
        for name, size in zip(graph.graph_input_names, order, strict=True)
        if isinstance(size, str)
    }
    for guard in graph.sizevars.shape_env.guards:
        symbols = list(guard.expr.free_symbols)
        corners = itertools.product(*(limits.get(symbol, [symbol]) for symbol in symbols))
        for corner in corners:
            if guard.expr.subs(dict(zip(symbols, corner, strict=True))) != True:  # noqa: E712
                raise RuntimeError(
                    f"Inductor's code rests on the unknown guard {guard.expr}, "
                    f"which fails at {dict(zip(symbols, corner, strict=True))}"
                )


def _reads_after_writing(graph: Any, aliases: Mapping[Any, str]) -> bool:
    """One loop reads an element before it writes it. A later loop would read the new value."""
    written: set[str] = set()
    for loop in graph.scheduler.nodes:
        if any(aliases.get(read.name) in written for read in loop.read_writes.reads):
            return True
        written.update(name for output in loop.get_outputs() for name in output.get_mutations())
    return False


def _take_apart(source: str, names: Sequence[str | None]) -> Generated:
    """Run the `call` of Inductor's module on symbols with these names, and note what it does."""
    kernels, call = parse_wrapper(source, dropped=("del ", "args.clear"))
    if found := re.search(r"\baten\.(\w+)", call):
        raise RuntimeError(f"Inductor has no code of its own for the operation `{found[1]}`")
    result = Generated(kernels, [], {})

    def allocate(shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype) -> Any:
        name = f"temporary{len(result.temporaries)}"
        result.temporaries[name] = str(math.prod(shape)), dtype
        return sympy.Symbol(name)

    def view(memory: Any, shape: Any, strides: Any, offset: Any) -> Any:
        if offset != 0:
            raise RuntimeError("Inductor has written a wrapper of an unknown form")
        return memory

    def note(name: str, *arguments: Any, stream: None = None) -> None:
        result.calls.append((name, [*map(str, arguments)]))

    namespace: dict[str, Any] = {
        **{name: partial(note, name) for name in kernels},
        **{name: SimpleNamespace(run=partial(note, name)) for name in kernels if "triton" in name},
        **dict.fromkeys(("empty_strided_cpu", "empty_strided_cuda"), allocate),
        **dict.fromkeys(("copy_if_misaligned", "copy_misaligned"), lambda memory: memory),
        "reinterpret_tensor": view,
        "get_raw_stream": lambda index: None,
        "torch": torch,
    }
    exec(call, namespace)
    namespace["call"]([name and sympy.Symbol(name) for name in names])
    return result
