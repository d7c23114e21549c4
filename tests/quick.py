"""Which tests make the quick tier: most eager ones, and compiled AdamW and Lamb in float32."""

_BUILDS_KERNELS = (
    "compil",
    "tracker",
    "ten_thousand",
    "long_row",
    "even_read",
    "launches",
    "dynamo",
)
# Sweeps over all optimizers or all moments of a step.
_SLOW = (
    "real_thresholds",
    "test_any_script",
    "test_properties",
    "test_range",
    "test_interrupts",
    "test_torch_configurations",
    "near_its_wide_run",
    "around_each_of_ours",
    "extras_replay_too",
    "follow_float32_on_average",
)
_COMPILED_ANYWAY = ("test_addresses", "test_compiled_float32", "test_tracker")


def is_quick(item):
    if item.get_closest_marker("cuda") or any(word in item.nodeid for word in _SLOW):
        return False
    arguments = item.callspec.params if hasattr(item, "callspec") else {}
    name = getattr(arguments.get("config"), "name", None)
    if any(word in item.nodeid for word in _COMPILED_ANYWAY) and name in ("adamw", "lamb"):
        return True
    return not (arguments.get("compile") or any(word in item.nodeid for word in _BUILDS_KERNELS))
