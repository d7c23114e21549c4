"""Gets Inductor's code for a function from torch.compile. Only the worker imports this.

It teaches Inductor two operations, `load` and `store`, whose every row starts where a table says.
Indexing would do that too, but only for whole, aligned lines of a fixed length.
"""

import ast
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, _dynamo
from torch._functorch import config as aot_config
from torch._inductor import ir
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.graph import GraphLowering
from torch._inductor.lowering import register_lowering
from torch._inductor.virtualized import V, ops
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

# Every argument is as long as an address space, so offsets have 64 bits and no length is passed.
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
    "cpp.dynamic_threads": True,
    # Inductor would keep a long expression's parts in whole tensors between separate loops.
    **{f"realize_{limit}_threshold": 1000 for limit in ("reads", "opcount", "acc_reads")},
    "max_fusion_size": 1000,
    "cpp.max_horizontal_fusion_size": 1000,
    "aggressive_fusion": True,
    "score_fusion_memory_threshold": 0,
}

_PLACE = "Tensor? first, int granule, int offset, SymInt[] strides"
_library = torch.library.Library("compiled_optim", "DEF")
_library.define(f"load(Tensor memory, {_PLACE}, SymInt[] shape) -> Tensor")
_library.define(f"store(Tensor(a!) memory, {_PLACE}, Tensor value) -> ()")
torch.library.register_fake("compiled_optim::load", lambda *a: a[0].new_empty(a[-1]), lib=_library)
torch.library.register_fake("compiled_optim::store", lambda *_: None, lib=_library)
load, store = torch.ops.compiled_optim.load, torch.ops.compiled_optim.store


def _indexer(first: Any, granule: int, offset: int, strides: Sequence[Any]) -> Callable[..., Any]:
    """`granule·first[i] + offset + i·strides[0] + j·strides[1] + …`"""
    read_first = None if first is None else first.make_loader()

    def index(at: Sequence[Any]) -> list[Any]:
        place = offset + sum(i * stride for i, stride in zip(at, strides, strict=True))
        if read_first is not None:
            start = ops.indirect_indexing(read_first(at[:1]), _EVERYTHING, False, False)
            place += granule * start
        return [place]

    return index


@register_lowering(load, type_promotion_kind=None)
def _lower_load(memory: Any, *arguments: Any) -> Any:
    index, read = _indexer(*arguments[:-1]), memory.make_loader()
    return ir.Pointwise.create(
        device=memory.get_device(),
        dtype=memory.get_dtype(),
        inner_fn=lambda at: read(index(at)),
        ranges=arguments[-1],
    )


@register_lowering(store, type_promotion_kind=None)
def _lower_store(memory: Any, *arguments: Any) -> None:
    value = arguments[-1]
    scatter = ir.Scatter(
        device=memory.get_device(),
        dtype=memory.get_dtype(),
        inner_fn=value.make_loader(),
        ranges=value.get_size(),
        output_indexer=_indexer(*arguments[:-1]),
    )
    layout = ir.MutationLayoutSHOULDREMOVE(memory)
    buffer = ir.ComputedBuffer(name=None, layout=layout, data=scatter)
    buffer.name = V.graph.register_buffer(buffer)
    V.graph.register_operation(buffer)


class Generated(NamedTuple):
    # The source of `call(args)`, and for each of its args our argument's index or a size's name.
    call: str
    order: list[int | str | None]
    # The C++ or Triton source of each kernel that it calls.
    kernels: dict[str, str]


class _Finished(Exception):
    """Stops Inductor before it builds and loads what it has written."""


def generate(
    function: Callable[..., None],
    dtypes: Sequence[torch.dtype],
    sizes: Mapping[str, tuple[int, int]],
    aliases: Mapping[int, int],
    device: torch.device,
    *,
    vectorise: bool = True,
    is_told: bool = False,
) -> Generated:
    """Compile `function(*arguments, *sizes)`, where a size is the length of an unused vector.

    `sizes` gives each one's typical and largest value. `aliases` maps arguments that are read
    to those through which the same memory is written. Inductor is told of that only if the
    function cannot be one loop, for it then keeps whole temporaries.
    """
    mode = FakeTensorMode()
    lengths = [(_EVERYTHING, dtype) for dtype in dtypes]
    lengths += [(typical, torch.uint8) for typical, _ in sizes.values()]
    examples = [
        FakeTensor(mode, torch.empty(length, dtype=dtype, device="meta"), device)
        for length, dtype in lengths
    ]
    if is_told:
        examples = [examples[aliases.get(index, index)] for index in range(len(examples))]
    for example in examples[len(dtypes) :]:
        _dynamo.mark_dynamic(example, 0)
    names = {typical: name for name, (typical, _) in sizes.items()}
    places = {id(example): index for index, example in enumerate(examples[: len(dtypes)])}
    order: list[int | str | None] = []
    written: list[tuple[str, Any]] = []

    def write_only(graph: Any) -> None:
        written.append((graph.codegen()[0].value, graph))
        raise _Finished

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
    hidden = {arguments[read]: arguments[to] for read, to in aliases.items() if not is_told}
    if _reads_after_writing(graph, hidden):
        return generate(function, dtypes, sizes, aliases, device, vectorise=vectorise, is_told=True)
    call, kernels = _take_apart(source)
    return Generated(call, order, kernels)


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


def _reads_after_writing(graph: Any, aliases: Mapping[str, str]) -> bool:
    """One loop reads an element before it writes it. A later loop would read the new value."""
    written: set[str] = set()
    for loop in graph.scheduler.nodes:
        if any(aliases.get(read.name) in written for read in loop.read_writes.reads):
            return True
        written.update(name for output in loop.get_outputs() for name in output.get_mutations())
    return False


def _take_apart(source: str) -> tuple[str, dict[str, str]]:
    """The `call` of Inductor's module, without its choice of device and stream, and its kernels."""
    call, kernels = None, {}
    for node in ast.parse(source).body:
        match node:
            case ast.FunctionDef(name="call"):
                call = node
            case ast.Assign(
                targets=[ast.Name(id=name)],
                value=ast.Call(
                    func=ast.Attribute(value=ast.Name(id="async_compile")),
                    args=[_, ast.Constant(value=str(code))],
                ),
            ):
                kernels[name] = code
    assert call is not None
    flat = [s for node in call.body for s in (node.body if isinstance(node, ast.With) else [node])]
    needless = ("del ", "args.clear", "torch.cuda.set_device")
    call.body = [s for s in flat if not ast.unparse(s).startswith(needless)]
    return ast.unparse(call), kernels
