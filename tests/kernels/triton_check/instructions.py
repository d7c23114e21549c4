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

# Clocks a second over its 132 multiprocessors, and bytes a second.
_CLOCKS, _BANDWIDTH = 132 * 1.755e9, 3.0e12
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
        return 8 * self._count(_HALF_VECTOR)

    @property
    def resident_warps(self):
        """How many a multiprocessor has registers for. It hands those out in eights."""
        return _REGISTERS // (32 * 8 * -(-self.registers // 8))

    def _count(self, pattern):
        return sum(n for name, n in self.instructions.items() if re.fullmatch(pattern, name))


@functools.cache
def read_code(cubin):
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(cubin)
        command = [_TOOLS / "cuobjdump", "-sass", "-res-usage", file.name]
        listing = subprocess.check_output(
            command, text=True, env={"PATH": str(_TOOLS)}, stderr=subprocess.DEVNULL
        )
    lines = [(int(at, 16), name, rest) for at, name, rest in _INSTRUCTION.findall(listing)]

    def jumps(kind):
        found = ((at, re.search(r"0x(\w+)", rest)) for at, name, rest in lines if kind in name)
        return [(at, int(to[1], 16)) for at, to in found if to]

    # The rare slow paths of divisions and roots are functions after the kernel's end.
    end = min((to for _, to in jumps("CALL")), default=math.inf)
    loops = []
    for first, last in sorted((to, at) for at, to in jumps("BRA") if to < at < end):
        if loops and first <= loops[-1][1]:
            loops[-1][1] = max(last, loops[-1][1])
        else:
            loops.append([first, last])
    once, bodies = Counter(), [Counter() for _ in loops]
    for at, name, _ in lines:
        inside = (body for body, (a, b) in zip(bodies, loops, strict=True) if a <= at <= b)
        next(inside, once)[name] += at < end
    # Each loop is there a second time without vectors, for tiles that are not aligned.
    vectors = [body for body in bodies if any(re.match(r"LDG.*\.128", name) for name in body)]
    usage = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", listing)}
    spilled = usage["STACK"] + usage["LOCAL"]
    return Code(once, sum(vectors or bodies, Counter()), usage["REG"], spilled)


def rounds_of(loops, lengths):
    """How often a thread block goes round along each of Inductor's axes, for one tile."""
    blocks, whole = dict(loops.tiling.blocks), math.prod(lengths)
    if "R0_BLOCK" in blocks:
        terms = math.prod(lengths[axis] for axis in loops.summed) if loops.summed else whole
        terms = terms if loops.summed or len(lengths) == 1 else lengths[-1]  # a block's maximum
        numbers = {"XBLOCK": whole // terms, "R0_BLOCK": terms}
    elif "YBLOCK" in blocks:
        numbers = {"XBLOCK": lengths[-1], "YBLOCK": whole // lengths[-1]}
    else:
        numbers = {"XBLOCK": whole}
    return {axis: -(-number // blocks[axis]) for axis, number in numbers.items()}


def cost_of(launches):
    """Its bytes are those of the operands that have a value for each element of a launch."""
    instructions, moved, codes = Counter(), 0, []
    for source, entry, cuts in launches:
        codes.append(code := read_code(entry.binaries["cubin"]))
        threads, copies = entry.meta["threads"], _copies(source, code, entry.meta["threads"])
        for cut in cuts:
            tiles = math.prod(cut.counts)
            rounds = tiles * math.prod(rounds_of(source.loops, cut.lengths).values())
            for counter, times in ((code.once, tiles), (code.looped, rounds / copies)):
                instructions.update({name: n * times * threads for name, n in counter.items()})
            whole = (p.dtype.itemsize for p in source.pointers if _is_whole(source, p))
            # The tiles of a fingerprint cover only a sample of the elements.
            elements = min(math.prod(cut.extents), tiles * math.prod(cut.lengths))
            moved += elements * sum(whole) * (not source.is_per_tensor)
    most = max(code.registers for code in codes), max(code.spilled_bytes for code in codes)
    return Cost(instructions, moved, *most)


def _copies(source, code, threads):
    """How often the assembler has copied a loop's body, which shows in its vectors."""
    elements = math.prod(dict(source.loops.tiling.blocks).values()) / threads
    runs = (p for p in source.pointers if p.is_run and not _is_part(source, p))
    needed = elements * sum(pointer.dtype.itemsize for pointer in runs) / 16
    found = sum(n for name, n in code.looped.items() if re.fullmatch(_VECTOR, name))
    return max(found // max(needed, 1), 1)


def _is_whole(source, pointer):
    address = dict(source.lookups)[f"at{pointer.operand}"]
    return all(f"start{axis}" in address for axis in range(len(source.loops.axes)))


def _is_part(source, pointer):
    """Whether it is where a tile leaves its part of a sum, which is written once."""
    return "count" in dict(source.lookups)[f"at{pointer.operand}"]
