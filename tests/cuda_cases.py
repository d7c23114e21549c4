"""Which cases of a test would tell something new on a GPU.

A GPU has its own kernels, launches, streams and graphs. So each rule's kernels run there, plainly
and captured. Any other test is about code that all rules share, and two of its cases will do.
"""

from collections import defaultdict

_CASES_OF_A_TEST = 2
# Each case of these is another kernel, or another thing for a graph to hold.
_WHOLE = (
    "tests/gpu/",
    "::test_compiled_float32",
    "::test_a_graph_of_the_very_first_step",
    "::test_tails_misaligned_views",
    "::test_what_no_graph_can_hold",
    "::test_what_a_graph_can_hold",
    "::test_a_change_to_what_it_reads",
    "::test_layers_with_state_of_their_own",
    "::test_the_code_runs",
)
# These are about checks and bookkeeping on the host.
_ONE_CASE = ("tests/checkpoints/", "tests/tool/", "/test_bad_input", "/test_switching")
# A rule without sums, one with sums over tensors, and one with sums over rows and columns.
_RULES = ("adamw", "lamb", "adafactor")


def redundant(items):
    by_test = defaultdict(list)
    for item in items:
        if item.get_closest_marker("cuda") and not any(part in item.nodeid for part in _WHOLE):
            by_test[item.nodeid.partition("[")[0]].append(item)
    dropped = []
    for test, cases in by_test.items():
        count = 1 if any(part in test for part in _ONE_CASE) else _CASES_OF_A_TEST
        dropped += sorted(cases, key=_rank)[count:]
    return dropped


def _rank(item):
    """Compiled cases come first, as they are what users run."""
    arguments = item.callspec.params if hasattr(item, "callspec") else {}
    name = getattr(arguments.get("config"), "name", None)
    is_eager = arguments.get("compile", arguments.get("tracked")) is False
    return is_eager, _RULES.index(name) if name in _RULES else len(_RULES)
