"""Edits to Inductor's C++. They change how it is called and how data moves: no arithmetic."""

import re
from collections.abc import Mapping, Sequence

_DEFINITION = re.compile(r"(\s*)auto (tmp\d+) =(.*)")
# A read of one value, or a part of the index for one.
_LOOKUP = re.compile(
    r" (in_ptr\d+\[[^\]]*\]|int64_t\(tmp\d+ [+*] tmp\d+\)|static_cast<int64_t>\(\d+\)|tile\d+);"
)
_VARIABLE = re.compile(r"\b(?:x\d+\w*|tmp\w+)\b")
_VECTOR_LOAD = re.compile(
    r"^(\s*)(?=auto tmp\d+ = ([\w:<>,]+)::loadu\("
    r"(in_ptr\d+ \+ static_cast<int64_t>\(.*\btmp\d+\b.*?\)), "
    r"static_cast<int64_t>\(\d+\)\);$)",
    re.MULTILINE,
)
_RAMP = re.compile(r"(at::vec::VectorizedN?<int32_t(?:,\d)?>)::arange\((tmp\d+), 1\)")
_MASKED_TO_BF16 = re.compile(
    r"(auto (tmp\d+) = tmp\d+ & (?P<mask>tmp\d+);\s*"
    r"auto (tmp\d+) = .* std::memcpy\(&to, &\2, .*\s*"
    r"auto tmp\d+ = )at::vec::convert<at::BFloat16,1,float,2>(?=\(\4\);)"
)
# In bytes. A core's own prefetcher stops at the end of each page, and a tile is about a page long.
_AHEAD = 1024
_HELPERS = """
#include <cstdint>
#include <cstring>
#include <tuple>
template <class... Arguments>
static void unpack(void (*kernel)(Arguments...), const int64_t* cells) {
    // The elements of a braced list are evaluated in order.
    std::apply(kernel, std::tuple<Arguments...>{(Arguments)*cells++...});
}
// In a template, g++ would not take these types for vectors.
#define UPPER_HALVES(wide) ({ \
    uint32_t __attribute__((vector_size(sizeof wide))) words; \
    typedef uint16_t Halves __attribute__((vector_size(sizeof wide / 2))); \
    std::memcpy(&words, &wide, sizeof words); \
    const Halves halves = __builtin_convertvector(words >> 16, Halves); \
    at::vec::Vectorized<at::BFloat16>::loadu(&halves); })
"""


def library_source(kernels: Mapping[str, str]) -> str:
    """Each kernel under its name, taking one array: whether to use threads, then its arguments."""
    parts = [_HELPERS]
    for name, code in kernels.items():
        code = _with_lookups_hoisted(_with_thread_switch(f"{name}_loops", code), "tile", ["x0"])
        code = _with_lookups_hoisted(code, "row", ["x0", "x1"])
        code = _with_prefetch(_without_second_rounding(code))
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
    lines = r"for (size_t at = 0; at < sizeof(\2); at += 64)"
    prefetch = rf"__builtin_prefetch((const char*)(\3) + {_AHEAD} + at);"
    return _VECTOR_LOAD.sub(rf"\1{lines} {prefetch}\n\1", code)


def _without_second_rounding(code: str) -> str:
    """A float whose lower half has just been cleared is a bf16 as it stands."""

    def replace(cast: re.Match[str]) -> str:
        def argument_of(name: str) -> str:
            definition = code[: cast.start()].rpartition(f"auto {name} = ")[2].partition(";")[0]
            found = re.fullmatch(r"[\w:<>,]+\(([\w-]+)\)", definition)
            return found[1] if found else ""

        is_exact = argument_of(argument_of(cast["mask"])) == str(-0x10000)
        return f"{cast[1]}UPPER_HALVES" if is_exact else cast[0]

    return _MASKED_TO_BF16.sub(replace, code)


def _with_lookups_hoisted(code: str, unit: str, counters: Sequence[str]) -> str:
    """Look the addresses and numbers of a tile or row up once, not for every vector.

    The C++ compiler may not do that, as it cannot tell the tables from the memory being written.
    """
    lines: list[str] = []
    hoisted: dict[str, str] = {}
    known: dict[str, str] = {}
    top = None
    for line in code.splitlines():
        if lines and lines[-1].lstrip().startswith(f"for(int64_t {counters[-1]}="):
            top, hoisted, known = len(lines), {}, {}
        elif top is not None and line == lines[top].partition("{")[0] + "}":
            top = None
        elif top is not None and (definition := _DEFINITION.match(line)):
            indent, name, value = definition.groups()
            known.pop(name, None)
            lookup = _LOOKUP.fullmatch(value)
            if lookup and {*_VARIABLE.findall(value)} <= {*counters, *known}:
                read = _VARIABLE.sub(lambda found: known.get(found[0], found[0]), lookup[1])  # noqa: B023
                if read not in hoisted:
                    hoisted[read] = f"{unit}{len(hoisted)}"
                    lines[top] += f" const auto {hoisted[read]} = {read};"
                known[name] = hoisted[read]
                line = f"{indent}auto {name} = {known[name]};"
        lines.append(line)
    return "\n".join(lines) + "\n"
