"""Reads from a kernel's PTX how many bits it moves at a time."""

import re
from collections import defaultdict

from compiled_optim.backends.source import Access


def element_widths(source, entry):
    """For each argument with a value for every weight, the widths of its loads or stores."""
    widths = {
        argument: set()
        for argument in source.arguments
        if argument.access is Access.MEMORY and argument.ref.unit == "element"
    }
    for name, launch in entry.meta["kernels"].items():
        parameters = re.search(r"arrange\((.*)\)", launch["arrange"])[1].split(", ")
        passed = re.search(rf"{name}\.run\((.*), stream", entry.meta["call"])[1].split(", ")
        found = pointer_widths(launch)
        for parameter, value in zip(parameters, passed, strict=True):
            if parameter in found and (place := re.fullmatch(r"arg(\d+)_1", value)):
                argument = source.arguments[entry.meta["order"][int(place[1])]]
                widths.get(argument, set()).update(found[parameter])
    return widths


def pointer_widths(launch):
    """Each instruction follows a note of the source line that it comes from."""
    lines, line, widths = launch["source"].splitlines(), "", defaultdict(set)
    is_inline = False
    for instruction in launch.get("ptx", "").splitlines():
        if edge := re.search(r"// (begin|end) inline asm", instruction):
            is_inline = edge[1] == "begin"
        # In inline assembly, Triton 3.8's notes count the assembly's own lines.
        elif not is_inline and (place := re.search(r"\.loc\s+(\d+) (\d+)", instruction)):
            line = lines[int(place[2]) - 1] if place[1] == "1" else ""
        elif access := re.search(r"\b(?:ld|st)\.global\S*?(?:\.v(\d))?\.b(\d+)\s", instruction):
            pointer = re.search(r"tl\.(?:load|store)\((\w+)", line)[1]
            widths[pointer].add(int(access[1] or 1) * int(access[2]))
    return widths
