"""Builds the segments of one update into an entry of the store. `build` runs in the worker."""

import pickle
import re
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from compiled_optim._torch import modes
from compiled_optim.graphs.operations.script import Op, TensorRef, map_operands
from compiled_optim.kernels.cpp_compiler import compile_command, link, precompiled_header
from compiled_optim.kernels.store import Entry
from compiled_optim.kernels.target import Target

from .functions import SegmentFunction
from .segments import SegmentSource

_DRIVER = """
#include <string>
#include <utility>
template <class... Parameters, size_t... at>
static inline void spread(void (*kernel)(Parameters...), const int64_t* cells,
                          std::index_sequence<at...>) {
    kernel((Parameters)cells[at]...);
}
template <class... Parameters>
static inline void spread(void (*kernel)(Parameters...), const int64_t* cells) {
    spread(kernel, cells, std::index_sequence_for<Parameters...>());
}
// A cell that holds the address of a TensorImpl is an at::Tensor, which is what these take.
#define tensor(at) (void*)(cells + at)
extern "C" int32_t aoti_torch_cpu_mm_out(void*, void*, void*);
extern "C" int32_t aoti_torch_cpu_bmm_out(void*, void*, void*);
extern "C" int32_t aoti_torch_cpu_addmm_out(void*, void*, void*, void*, double, double);
static void check(int32_t code) {
    if (code) throw std::runtime_error("a matrix product has failed");
}
extern "C" void call_mm(const int64_t* cells) {
    check(aoti_torch_cpu_mm_out(tensor(0), tensor(1), tensor(2)));
}
extern "C" void call_bmm(const int64_t* cells) {
    check(aoti_torch_cpu_bmm_out(tensor(0), tensor(1), tensor(2)));
}
extern "C" void call_addmm(const int64_t* cells) {
    check(aoti_torch_cpu_addmm_out(tensor(0), tensor(1), tensor(2), tensor(3), 1, 1));
}
// A kernel of an optimizer.
extern "C" void call_launch(const int64_t* cells) {
    ((void (*)(int64_t, int64_t, int64_t))cells[0])(cells[1], cells[2], cells[3]);
}
// Each step is the address of a function, and that of its cells. It returns an error, if any.
extern "C" const char* run(int64_t count, const int64_t* steps) {
    static thread_local std::string error;
    try {
        for (int64_t at = 0; at < 2 * count; at += 2) {
            ((void (*)(const int64_t*))steps[at])((const int64_t*)steps[at + 1]);
        }
    } catch (const std::exception& failure) {
        error = failure.what();
        return error.c_str();
    }
    return nullptr;
}
"""


class KernelCall(NamedTuple):
    name: str
    # Operands and integers.
    args: tuple[Any, ...]
    # On a GPU.
    grid: tuple[int, ...] = ()


class Code(NamedTuple):
    """What has become of a segment. Its own buffers are numbered after the segment's."""

    steps: list[KernelCall | Op]
    sizes: list[int]


class FusionJob(NamedTuple):
    sources: tuple[SegmentSource, ...]
    threads: int

    def build(self, target: Target) -> Entry:
        from compiled_optim._torch import whole_graphs

        compiler = whole_graphs.Compiler(target.kind, target.architecture, self.threads)
        kernels: dict[str, str] = {}
        codes = [_compile(source, compiler, kernels) for source in self.sources]
        if target.kind == "cuda":
            blocks, binaries = _build_triton(codes, self.sources, kernels, target)
        else:
            blocks = {}
            binaries = {"library": _build_cpp(kernels, target)}
        meta = {"source": "\n".join(kernels), "blocks": blocks}
        return Entry(meta, {"codes": pickle.dumps(codes), **binaries})


def _compile(source: SegmentSource, compiler: Any, kernels: dict[str, str]) -> Code:
    """`kernels` has the name of each kernel's text, and gets the new ones."""
    function = SegmentFunction(source, compiler.device)
    layouts = [(x.offset, x.shape, x.strides, x.dtype) for x in function.inputs]
    inputs, calls, outputs = compiler.compile(function, layouts)
    sizes = list(source.sizes)
    pairs = zip(inputs, function.inputs, strict=True)
    numbers = {modes.memory_of(tensor): operand.buffer for tensor, operand in pairs}
    copies = []
    for tensor, operand in zip(outputs, function.outputs, strict=True):
        if modes.memory_of(tensor) not in numbers and _can_lie_in(tensor, operand, sizes):
            numbers[modes.memory_of(tensor)] = operand.buffer
        else:
            copies.append((operand, tensor))

    def describe(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: describe(item) for key, item in value.items()}
        if isinstance(value, list):
            return [describe(item) for item in value]
        if isinstance(value, tuple):
            return tuple(describe(item) for item in value)
        if not isinstance(value, Tensor):
            return value
        if (key := modes.memory_of(value)) not in numbers:
            numbers[key] = len(sizes)  # type: ignore[assignment]
            sizes.append(modes.storage_of(value).nbytes())
        offset = int(value.storage_offset())
        return TensorRef(numbers[key], offset, tuple(value.shape), value.stride(), value.dtype)

    steps: list[KernelCall | Op] = []
    for callee, args, kwargs, results in calls:
        if isinstance(callee, str):
            name = kernels.setdefault(callee, f"k{len(kernels)}")
            steps.append(KernelCall(name, describe(args)))
        else:
            steps.append(Op(str(callee), describe(args), describe(kwargs), describe(results), []))
    for target, tensor in copies:
        steps.append(Op("aten.copy_.default", (target, describe(tensor)), {}, target, []))
    return Code(steps, sizes)


def _can_lie_in(tensor: Tensor, operand: TensorRef, sizes: list[int]) -> bool:
    steps = zip(tensor.shape, tensor.stride(), operand.strides, strict=True)
    return (
        all(size < 2 or one == other for size, one, other in steps)
        and tensor.storage_offset() == operand.offset
        and modes.storage_of(tensor).nbytes() <= sizes[operand.buffer]  # type: ignore[call-overload]
    )


def _build_cpp(kernels: dict[str, str], target: Target) -> bytes:
    texts = [
        re.sub(r'extern "C"\s+void\s+\w+\(', f"static void {name}(", text)
        for text, name in kernels.items()
    ]
    calls = [
        f'extern "C" void call_{name}(const int64_t* cells) {{ spread({name}, cells); }}'
        for name in kernels.values()
    ]
    command = [*compile_command(target), *precompiled_header(target).result()]
    return link(command, "\n".join([*texts, _DRIVER, *calls]), "-ltorch_cpu")


def _build_triton(
    codes: list[Code], sources: tuple[SegmentSource, ...], kernels: dict[str, str], target: Target
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Each kernel is built for the alignments that its calls have, and each call gets its grid."""
    from compiled_optim._torch.whole_graphs import build_triton

    texts = {name: text for text, name in kernels.items()}
    blocks = {}
    cubins = {}
    for code, source in zip(codes, sources, strict=True):
        first_byte = partial(_first_byte, source)
        for index, step in enumerate(code.steps):
            if isinstance(step, KernelCall):
                values = map_operands(first_byte, step.args)
                aligned = sum((value % 16 == 0) << at for at, value in enumerate(values))
                name = f"{step.name}_{aligned:x}"
                kernel = build_triton(texts[step.name], values, int(target.architecture))
                blocks[name], cubins[name] = kernel.block, kernel.cubin
                args = tuple(step.args[at] for at in kernel.passed)
                code.steps[index] = KernelCall(name, args, kernel.grid)
    return blocks, cubins


def _first_byte(source: SegmentSource, operand: TensorRef) -> int:
    """A number that is aligned as the operand's address is. Inductor's own buffers are aligned."""
    number: Any = operand.buffer
    misalignment = source.misalignments[number] if number < len(source.misalignments) else 0
    return int(misalignment + operand.offset * operand.dtype.itemsize)
