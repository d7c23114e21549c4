"""Which CUDA cases of a test only repeat what its others show.

A GPU has its own kernels, launches, streams and graphs. The tests of those are marked
`every_cuda_case`. Any other test is about code that all rules share, and two of its cases will do.
"""

from collections import defaultdict

_CASES_OF_A_TEST = 2
# A rule without sums, one with sums over tensors, and one with sums over rows and columns.
_PREFERRED = ("adamw", "lamb", "adafactor")


def repeated_cuda_cases(items):
    cases_by_test = defaultdict(list)
    for item in items:
        if item.get_closest_marker("cuda") and not item.get_closest_marker("every_cuda_case"):
            cases_by_test[item.parent, item.originalname].append(item)
    repeated = []
    for cases in cases_by_test.values():
        repeated += sorted(cases, key=_priority)[_CASES_OF_A_TEST:]
    return repeated


def _priority(item):
    """Compiled cases come first, as they are what users run, and then the preferred rules."""
    arguments = item.callspec.params if hasattr(item, "callspec") else {}
    is_eager = arguments.get("compile") is False or arguments.get("tracked") is False
    name = getattr(arguments.get("config"), "name", None)
    place = _PREFERRED.index(name) if name in _PREFERRED else len(_PREFERRED)
    return is_eager, place
