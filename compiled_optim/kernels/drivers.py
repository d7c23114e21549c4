"""The code around Inductor's kernels, which finds each tile's arguments and calls them."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch

from .source import Source

if TYPE_CHECKING:
    from compiled_optim._torch.inductor import Generated

_CPP = """
#include <algorithm>
#include <alloca.h>
#define read8(table, index) ((const int8_t*)table)[index]
#define read32(table, index) ((const int32_t*)table)[index]
#define read64(table, index) ((const int64_t*)table)[index]
#define narrow(value) int32_t(value)
#define least std::min
template <class... Parameters, class... Arguments>
static inline void call(void (*kernel)(Parameters...), Arguments... arguments) {{
    kernel((Parameters)arguments...);
}}
// The number of tiles that this tile's tensor has, and the cost of each, in elements.
static inline std::pair<int64_t, int64_t> weigh(const int64_t* parameters, int32_t tile) {{
    {lookups}
    return {{{count}, is_active ? {length} + {tile_cost} : 0}};
}}
static void run_tile(const int64_t* parameters, int32_t tile) {{
    {body}
}}
// Each thread gets one run of tiles, and so finds in its cache what the last pass read.
static void run_share(const int64_t* parameters, int64_t tiles, int64_t thread, int64_t threads) {{
    int64_t total = 0, spent = 0;
    for (int64_t tile = 0; tile < tiles;) {{
        const auto [count, cost] = weigh(parameters, tile);
        tile += count, total += count * cost;
    }}
    const int64_t from = total * thread / threads, to = total * (thread + 1) / threads;
    for (int64_t tile = 0; spent < to;) {{
        const auto [count, cost] = weigh(parameters, tile);
        for (int64_t next = 0; cost && next < count && spent < to; ++next, spent += cost) {{
            if (spent >= from) run_tile(parameters, tile + next);
        }}
        tile += count;
    }}
}}
extern "C" void launch(int64_t tiles, int64_t is_threaded, const int64_t* parameters) {{
    if (!is_threaded) return run_share(parameters, tiles, 0, 1);
    #pragma omp parallel
    run_share(parameters, tiles, omp_get_thread_num(), omp_get_num_threads());
}}
"""
_TRITON = """
@triton.jit
def read{bits}(table, index):
    return tl.load(table.to(tl.pointer_type(tl.int{bits})) + index)
"""
_TRITON_HELPERS = """
@triton.jit
def narrow(value):
    return tl.cast(value, tl.int32)
@triton.jit
def least(a, b):
    return tl.minimum(a, b)
"""
_VECTOR_BYTES = 16
# A tile costs a CPU about as much as this many more elements.
TILE_COST = 64


def cpp_driver(source: Source, generated: "Generated") -> str:
    lines = [f"const auto {name} = parameters[{i}];" for i, name in enumerate(source.parameters)]
    lines += [f"const auto {name} = {value.replace('//', '/')};" for name, value in source.lookups]
    lookups = "\n    ".join(lines)
    for name, (count, dtype) in generated.temporaries.items():
        lines.append(f"void* const {name} = alloca(({count}) * {dtype.itemsize});")
    lines += [f"call({', '.join([name, *arguments])});" for name, arguments in generated.calls]
    axes = range(len(source.loops.axes))
    count, length = (" * ".join(f"{name}{axis}" for axis in axes) for name in ("count", "length"))
    body = "\n    ".join(lines)
    return _CPP.format(lookups=lookups, body=body, count=count, length=length, tile_cost=TILE_COST)


def triton_driver(
    source: Source, name: str, calls: Sequence[str], types: Mapping[str, torch.dtype]
) -> tuple[str, int]:
    """A kernel with one thread block for each tile, and the bytes of scratch that a tile needs.

    `calls` are the lines that run a tile, and `types` those of the addresses that they use.
    """
    lines = ["tile = tl.program_id(0)", *(f"{key} = {value}" for key, value in source.lookups)]
    temporaries = [key for key in types if key not in dict(source.lookups)]
    room = 8 if source.is_per_tensor else 8 * source.loops.tiling.size
    for index, key in enumerate(temporaries):
        lines.append(
            f"{key} = scratch + (tile.to(tl.int64) * {len(temporaries)} + {index}) * {room}"
        )

    def run(multiples: Mapping[str, int], blocks: Mapping[str, int]) -> str:
        values = []
        for key in (*types, *source.sizes):
            value = f"({key} & -{multiples[key]})" if key in multiples else key
            if key in types:
                dtype = str(types[key]).removeprefix("torch.").replace("bool", "int1")
                value += f".to(tl.pointer_type(tl.{dtype}))"
            hinted = f"tl.multiple_of({value}, {multiples.get(key)})"
            values.append(hinted if key in multiples else value)
        return f"run_tile({', '.join([*values, *map(str, blocks.values())])})"

    blocks = dict(source.loops.tiling.blocks)
    lines.append("if is_active != 0:")
    if multiples := _multiples_for_vectors(source):
        remainders = " | ".join(f"narrow({key}) & {n - 1}" for key, n in multiples.items())
        lines += [f"    if ({remainders}) == 0:", f"        {run(multiples, blocks)}", "    else:"]
        lines.append(f"        {run({}, source.loops.tiling.unaligned_blocks)}")
    else:
        lines.append(f"    {run({}, blocks)}")
    constants = [f"{axis}: tl.constexpr" for axis in blocks]
    functions = {
        f"run_tile({', '.join([*types, *source.sizes, *constants])})": calls,
        f"{name}({', '.join([*source.parameters, 'scratch'])})": lines,
    }
    parts = [_TRITON.format(bits=bits) for bits in (8, 32, 64)] + [_TRITON_HELPERS]
    parts += ["\n    ".join([f"@triton.jit\ndef {key}:", *body]) for key, body in functions.items()]
    return "\n".join(parts) + "\n", len(temporaries) * room


def _multiples_for_vectors(source: Source) -> dict[str, int]:
    """A tile is moved 16 bytes at a time if these addresses and sizes are such multiples."""
    if not source.is_vectorised:
        return {}
    runs, innermost = [p for p in source.pointers if p.is_run], str(len(source.loops.axes) - 1)
    elements = _VECTOR_BYTES // min(pointer.dtype.itemsize for pointer in runs)
    sizes = {name: elements for name in source.sizes if name.endswith(innermost)}
    return sizes | {f"at{pointer.operand}": _VECTOR_BYTES for pointer in runs}
