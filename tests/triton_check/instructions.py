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
        return 16 * self._count(r"(LDG|STG).*\.128.*")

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
        numbers = {"XBLOCK": whole // terms, "R0_BLOCK": terms}
    elif "YBLOCK" in blocks:
        numbers = {"XBLOCK": lengths[-1], "YBLOCK": whole // lengths[-1]}
    else:
        numbers = {"XBLOCK": whole}
    return {axis: -(-number // blocks[axis]) for axis, number in numbers.items()}


def cost_of(launches, elements):
    """Only passes over all `elements` count for the bytes, with their operands of that size."""
    instructions, moved, codes = Counter(), 0, []
    for launch in launches:
        source, threads = launch.source, launch.entry.meta["threads"]
        codes.append(code := read_code(launch.entry.binaries["cubin"]))
        rounds = sum(
            math.prod(cut.counts) * math.prod(rounds_of(source.loops, cut.lengths).values())
            for cut in launch.cuts
        )
        for counter, times in ((code.once, launch.tiles), (code.looped, rounds)):
            instructions.update({name: n * times * threads for name, n in counter.items()})
        covered = sum(math.prod(cut.extents) for cut in launch.cuts)
        if covered > elements / 2:
            moved += covered * sum(
                p.dtype.itemsize for p in source.pointers if _is_whole(source, p)
            )
    most = max(code.registers for code in codes), max(code.spilled_bytes for code in codes)
    return Cost(instructions, moved, *most)


def _is_whole(source, pointer):
    address = dict(source.lookups)[f"at{pointer.operand}"]
    return all(f"start{axis}" in address for axis in range(len(source.loops.axes)))
