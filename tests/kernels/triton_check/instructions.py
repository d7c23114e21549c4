"""What an H100 would have to issue for a step, read from the kernels' machine code.

The times are bounds from published rates, and say nothing of latency. A loop counts as often as a
whole tile would run its innermost part, so the count errs upwards.
"""

import functools
import math
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import triton

# Clocks a second, over its 132 multiprocessors.
_CLOCKS = 132 * 1.755e9
# Bytes a second.
_BANDWIDTH = 3.0e12
# A multiprocessor issues for 128 threads in a clock, but has fewer lanes for some work.
_ISSUED = 128
_LANES = {
    64: r"IADD3|LOP3|SHF|[IF]SETP|F?SEL|(F|I|VI)MNMX|PRMT|LEA|IABS|PLOP3",
    16: r"MUFU|I2F|F2I|F2F|FRND",
}
_VECTOR = r"(LDG|STG).*\.128.*"
# A thread's eight codes of 8-bit state make half a vector. A warp still moves whole cache lines.
_HALF_VECTOR = r"(LDG\.E\.EF|STG\.E)\.64.*"
_REGISTERS = 2**16
_TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w\s+)?([A-Z][\w.]*)([^;]*);")


class Code(NamedTuple):
    """A kernel's instructions, on the path that an aligned tile takes."""

    once: Counter
    looped: Counter
    registers: int
    spilled_bytes: int


class Cost(NamedTuple):
    instructions: Counter
    # Those of them that are in the loops over a tile's elements.
    looped: Counter
    bytes: int
    registers: int
    spilled_bytes: int

    @property
    def issue_over_memory(self):
        """Above 1, the step cannot reach the speed of memory."""
        clocks = [self.instructions.total() / _ISSUED]
        clocks += [self._count(rf"({names})(\..*)?") / lanes for lanes, names in _LANES.items()]
        return max(clocks) / _CLOCKS / (self.bytes / _BANDWIDTH)

    @property
    def bytes_in_vectors(self):
        return 16 * self._count(_VECTOR)

    @property
    def bytes_in_half_vectors(self):
        # Without Inductor's hint to evict, which torch 2.11 leaves out here, a load looks like that
        # of an address. But addresses are read before the loop.
        return 8 * (self._count(_HALF_VECTOR) + self.looped["LDG.E.64"])

    @property
    def resident_warps(self):
        """How many a multiprocessor has registers for. It hands those out in eights."""
        return _REGISTERS // (32 * 8 * math.ceil(self.registers / 8))

    def _count(self, pattern):
        return sum(n for name, n in self.instructions.items() if re.fullmatch(pattern, name))


class _Line(NamedTuple):
    address: int
    name: str
    operands: str


@functools.cache
def read_code(cubin):
    listing = _disassemble(cubin)
    lines = [_Line(int(at, 16), name, rest) for at, name, rest in _INSTRUCTION.findall(listing)]
    # The rare slow paths of divisions and roots are functions after the kernel's end.
    end = min((target for _, target in _jumps(lines, "CALL")), default=math.inf)
    lines = [line for line in lines if line.address < end]

    loops = _outermost_loops(lines)
    bodies = [Counter(line.name for line in lines if line.address in loop) for loop in loops]
    once = Counter(line.name for line in lines) - sum(bodies, Counter())
    # Each loop is there a second time without vectors, for tiles that are not aligned.
    vectors = [body for body in bodies if any(re.match(r"LDG.*\.128", name) for name in body)]

    usage = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", listing)}
    spilled = usage["STACK"] + usage["LOCAL"]
    return Code(once, sum(vectors or bodies, Counter()), usage["REG"], spilled)


def _disassemble(cubin):
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(cubin)
        command = [_TOOLS / "cuobjdump", "-sass", "-res-usage", file.name]
        return subprocess.check_output(
            command, text=True, env={"PATH": str(_TOOLS)}, stderr=subprocess.DEVNULL
        )


def _jumps(lines, kind):
    """The address and the target of each jump of this kind."""
    for line in lines:
        target = re.search(r"0x(\w+)", line.operands)
        if kind in line.name and target:
            yield line.address, int(target[1], 16)


def _outermost_loops(lines):
    """The addresses that each jump backwards spans, with those that overlap joined."""
    spans = [(target, address) for address, target in _jumps(lines, "BRA") if target < address]
    loops = []
    for first, last in sorted(spans):
        if loops and first in loops[-1]:
            loops[-1] = range(loops[-1].start, max(last + 1, loops[-1].stop))
        else:
            loops.append(range(first, last + 1))
    return loops


def rounds_of(loops, lengths):
    """How often a thread block goes round along each of Inductor's axes, for one tile."""
    blocks = dict(loops.tiling.blocks)
    whole = math.prod(lengths)
    if "R0_BLOCK" in blocks:
        # Without a sum, what is reduced is the maximum of each block of 8-bit state.
        terms = math.prod(lengths[axis] for axis in loops.summed or [-1])
        numbers = {"XBLOCK": whole // terms, "R0_BLOCK": terms}
    elif "YBLOCK" in blocks:
        numbers = {"XBLOCK": lengths[-1], "YBLOCK": whole // lengths[-1]}
    else:
        numbers = {"XBLOCK": whole}
    return {axis: math.ceil(number / blocks[axis]) for axis, number in numbers.items()}


def cost_of(launches):
    """Its bytes are those of the operands that have a value for each element of a launch."""
    once = Counter()
    looped = Counter()
    moved = 0
    codes = []
    for source, entry, cuts in launches:
        code = read_code(entry.binaries["cubin"])
        codes.append(code)
        threads = entry.meta["threads"]
        copies = _copies(source, code, threads)
        for cut in cuts:
            tiles = math.prod(cut.counts)
            rounds = tiles * math.prod(rounds_of(source.loops, cut.lengths).values())
            once.update({name: n * tiles * threads for name, n in code.once.items()})
            looped.update({name: n * rounds / copies * threads for name, n in code.looped.items()})
            if not source.is_per_tensor:
                moved += _bytes_moved(source, cut)
    registers = max(code.registers for code in codes)
    spilled_bytes = max(code.spilled_bytes for code in codes)
    return Cost(once + looped, looped, moved, registers, spilled_bytes)


def _bytes_moved(source, cut):
    # The tiles of a fingerprint cover only a sample of the elements.
    elements = min(math.prod(cut.extents), math.prod(cut.counts) * math.prod(cut.lengths))
    return elements * sum(p.dtype.itemsize for p in source.pointers if _is_whole(source, p))


def _copies(source, code, threads):
    """How often the assembler has copied a loop's body, which shows in its vectors."""
    elements = math.prod(dict(source.loops.tiling.blocks).values()) / threads
    runs = (p for p in source.pointers if p.is_run and not _is_part(source, p))
    needed = elements * sum(pointer.dtype.itemsize for pointer in runs) / 16
    found = sum(n for name, n in code.looped.items() if re.fullmatch(_VECTOR, name))
    return max(found // max(needed, 1), 1)


def _is_whole(source, pointer):
    """Whether the operand has a value for each element."""
    address = dict(source.lookups)[f"at{pointer.operand}"]
    return all(f"start{axis}" in address for axis in range(len(source.loops.axes)))


def _is_part(source, pointer):
    """Whether it is where a tile leaves its part of a sum, which is written once."""
    return "count" in dict(source.lookups)[f"at{pointer.operand}"]
