"""Edits to Inductor's C++. They change how data moves, and no arithmetic."""

import re
from collections.abc import Callable

_LOOP = re.compile(r"\s*for\(int64_t (x\d+)=")
_READ = re.compile(r"(\s*auto tmp\d+ = )(in_ptr\d+\[[^\]]*\]);")
_VARIABLE = re.compile(r"\b(?:x\d+\w*|tmp\w+)\b")
_VECTOR_LOAD = re.compile(
    r"^(\s*)(?=auto tmp\d+ = ([\w:<>,]+)::loadu\("
    r"(in_ptr\d+ \+ static_cast<int64_t>\(.*\)), static_cast<int64_t>\(\d+\)\);$)",
    re.MULTILINE,
)
_BYTES_LOAD = re.compile(
    r"at::vec::Vectorized<int8_t>::loadu\((.*), static_cast<int64_t>\((8|16)\)\);$", re.MULTILINE
)
_RAMP = re.compile(r"(at::vec::VectorizedN?<int32_t(?:,\d)?>)::arange\((tmp\d+), 1\)")
_MASKED_TO_BF16 = re.compile(
    r"(auto (tmp\d+) = (?P<bits>tmp\d+) & (?P<mask>tmp\d+);\s*"
    r"auto (?P<wide>tmp\d+) = .* std::memcpy\(&to, &\2, .*\s*"
    r"auto tmp\d+ = )at::vec::convert<at::BFloat16,1,float,2>\((?P=wide)\);"
)
# In bytes. A core's own prefetcher stops at the end of each page.
_AHEAD = 2048
# In a template, g++ would not take these types for vectors.
_MACROS = """
#include <cstdint>
#include <cstring>
#define BYTES at::vec::Vectorized<int8_t>
#ifdef CPU_CAPABILITY_AVX2
#define UPPER_HALVES(wide) at::vec::Vectorized<at::BFloat16>(_mm256_permute4x64_epi64( \
    _mm256_packus_epi32(_mm256_srli_epi32(wide[0], 16), _mm256_srli_epi32(wide[1], 16)), 0xd8))
#define LOAD_BYTES_8(from) BYTES(_mm256_castsi128_si256(_mm_loadl_epi64((const __m128i*)(from))))
#define LOAD_BYTES_16(from) BYTES(_mm256_castsi128_si256(_mm_loadu_si128((const __m128i*)(from))))
#else
#define LOAD_BYTES_8(from) BYTES::loadu(from, 8)
#define LOAD_BYTES_16(from) BYTES::loadu(from, 16)
#define UPPER_HALVES(wide) ({ \
    uint32_t __attribute__((vector_size(sizeof wide))) words; \
    typedef uint16_t Halves __attribute__((vector_size(sizeof wide / 2))); \
    std::memcpy(&words, &wide, sizeof words); \
    const Halves halves = __builtin_convertvector(words >> 16, Halves); \
    at::vec::Vectorized<at::BFloat16>::loadu(&halves); })
#endif
"""


def edited(name: str, code: str) -> tuple[str, list[str]]:
    """The kernel under `name`, and the edits that found something to do.

    Code is right without them, so a miss is an error only in the tests.
    """
    code, found = re.subn(r'extern "C"\s+void\s+kernel\(', f"static inline void {name}(", code)
    # Each call would point one global variable at its own stack, while other threads do the same.
    code = re.sub(r"^.*\binductor_cpu_integer_div_error\w*\b.*\n", "", code, flags=re.MULTILINE)
    if found != 1 or "_flag" in code:
        raise RuntimeError("Inductor has written a C++ kernel of an unknown form")
    made = []
    for edit in EDITS:
        before, code = code, edit(code)
        made += [edit.__name__] * (code != before)
    return _MACROS + code, made


def hoist_reads(code: str) -> str:
    """Read a tensor's or a row's numbers once, not for every vector.

    The C++ compiler may not do that, as it cannot tell them from the memory being written.
    """
    lines = code.split("\n")
    # The counter of each loop that is open, and the line of its brace; first the function's own.
    loops = [("", lines.index("{"))] if "{" in lines else []
    for number, line in enumerate(lines):
        if loop := _LOOP.match(line):
            loops.append((loop[1], number + 1))
        elif len(loops) > 1 and line == lines[loops[-1][1]].partition("{")[0] + "}":
            loops.pop()
        elif read := _READ.fullmatch(line):
            for depth, (_, brace) in enumerate(loops[:-1]):
                if {*_VARIABLE.findall(read[2])} <= dict(loops[: depth + 1]).keys():
                    lines[brace] += f" const auto read_{number} = {read[2]};"
                    lines[number] = f"{read[1]}read_{number};"
                    break
    return "\n".join(lines)


def skip_second_rounding(code: str) -> str:
    """A float whose lower half has just been cleared is a bf16 as it stands."""

    def replace(cast: re.Match[str]) -> str:
        def argument_of(name: str) -> str:
            definition = code[: cast.start()].rpartition(f"auto {name} = ")[2].partition(";")[0]
            found = re.fullmatch(r"[\w:<>,]+\(([\w-]+)\)", definition)
            return found[1] if found else ""

        is_exact = argument_of(argument_of(cast["mask"])) == str(-0x10000)
        return f"{cast[1]}UPPER_HALVES({cast['bits']});" if is_exact else cast[0]

    return _MASKED_TO_BF16.sub(replace, code)


def prefetch(code: str) -> str:
    """Ask early for what a load will need. A prefetch is a hint, and never faults.

    It fills only the second cache. Filling the first is slower than no prefetch on AMD's Zen 4.
    """
    lines = r"for (size_t at = 0; at < sizeof(\2); at += 64)"
    hint = rf"__builtin_prefetch((const char*)(\3) + {_AHEAD} + at, 0, 2);"
    return _VECTOR_LOAD.sub(rf"\1{lines} {hint}\n\1", code)


def load_bytes_directly(code: str) -> str:
    """With AVX2, ATen copies a part of a vector through the stack, where its load then stalls."""
    return _BYTES_LOAD.sub(r"LOAD_BYTES_\2(\1);", code)


def add_constant_ramps(code: str) -> str:
    """ATen fills a ramp lane by lane, unless it is a constant."""
    return _RAMP.sub(r"\1(\2) + \1::arange(0, 1)", code)


EDITS: list[Callable[[str], str]] = [
    hoist_reads,
    skip_second_rounding,
    prefetch,
    load_bytes_directly,
    add_constant_ramps,
]
