"""Edits to Inductor's C++. They change how it is called and when memory is read: no arithmetic."""

import re
from collections.abc import Mapping

_TILE_LOOP = re.compile(r"\s*for\(int64_t x0=")
_DEFINITION = re.compile(r"(\s*)auto (tmp\d+) =(.*)")
_LOOKUP = re.compile(r" (in_ptr\d+\[[^\]]*\]);")
_VARIABLE = re.compile(r"\b(?:x\d+\w*|tmp\w+)\b")
_VECTOR_LOAD = re.compile(
    r"^(\s*)(?=auto tmp\d+ = [\w:<>,]+::loadu\("
    r"(in_ptr\d+ \+ static_cast<int64_t>\(.*\btmp\d+\b.*?\)), "
    r"static_cast<int64_t>\(\d+\)\);$)",
    re.MULTILINE,
)
_RAMP = re.compile(r"(at::vec::VectorizedN?<int32_t(?:,\d)?>)::arange\((tmp\d+), 1\)")
# In bytes. A core's own prefetcher stops at the end of each page, and a tile is about a page long.
_AHEAD = 1024
_UNPACK = """
#include <cstdint>
#include <tuple>
template <class... Arguments>
static void unpack(void (*kernel)(Arguments...), const int64_t* cells) {
    // The elements of a braced list are evaluated in order.
    std::apply(kernel, std::tuple<Arguments...>{(Arguments)*cells++...});
}
"""


def library_source(kernels: Mapping[str, str]) -> str:
    """Each kernel under its name, taking one array: whether to use threads, then its arguments."""
    parts = [_UNPACK]
    for name, code in kernels.items():
        code = _with_prefetch(_with_lookups_hoisted(_with_thread_switch(f"{name}_loops", code)))
        # ATen fills a ramp lane by lane, unless it is a constant.
        code = _RAMP.sub(r"\1(\2) + \1::arange(0, 1)", code)
        parts += [code, f'extern "C" void {name}(const int64_t* a) {{ unpack({name}_loops, a); }}']
    return "\n".join(parts)


def _with_thread_switch(name: str, code: str) -> str:
    """Let the caller keep a small launch on its own thread: Inductor always starts a team."""
    code, found = re.subn(r"\bvoid\s+kernel\(", f"void {name}(int64_t threaded, ", code)
    if found != 1:
        raise RuntimeError("Inductor has written a C++ kernel of an unknown form")
    return re.sub(r"(#pragma omp parallel)$", r"\1 if(threaded)", code, flags=re.MULTILINE)


def _with_prefetch(code: str) -> str:
    """Ask early for what a load by address will need. A prefetch is a hint, and never faults."""
    return _VECTOR_LOAD.sub(rf"\1__builtin_prefetch((const char*)(\2) + {_AHEAD});\n\1", code)


def _with_lookups_hoisted(code: str) -> str:
    """Look a tile's addresses and numbers up once, not for every vector.

    The C++ compiler may not do that, as it cannot tell the tables from the memory being written.
    """
    lines: list[str] = []
    hoisted: dict[str, str] = {}
    known: dict[str, str] = {}
    top = None
    for line in code.splitlines():
        if lines and _TILE_LOOP.match(lines[-1]):
            top, hoisted, known = len(lines), {}, {}
        elif top is not None and line == lines[top].partition("{")[0] + "}":
            top = None
        elif top is not None and (definition := _DEFINITION.match(line)):
            indent, name, value = definition.groups()
            known.pop(name, None)
            lookup = _LOOKUP.fullmatch(value)
            if lookup and {*_VARIABLE.findall(value)} <= {"x0", *known}:
                read = _VARIABLE.sub(lambda found: known.get(found[0], "x0"), lookup[1])  # noqa: B023
                if read not in hoisted:
                    hoisted[read] = f"tile{len(hoisted)}"
                    lines[top] += f" const auto {hoisted[read]} = {read};"
                known[name] = hoisted[read]
                line = f"{indent}auto {name} = {known[name]};"
        lines.append(line)
    return "\n".join(lines) + "\n"
