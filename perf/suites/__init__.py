"""Every suite by name, the quick ones first."""

from perf.suites import (
    backward,
    captured,
    extras,
    iterations,
    memory,
    sharded,
    situations,
    startup,
    steps,
)

SUITES = {
    "steps": steps.STEPS,
    "captured": captured.CAPTURED,
    "backward": backward.BACKWARD,
    "clipping": extras.CLIPPING,
    "eager": situations.EAGER,
    "reassigned": situations.REASSIGNED,
    "experts": situations.EXPERTS,
    "precision": extras.PRECISION,
    "sparse": extras.SPARSE,
    "scaling": extras.SCALING,
    "iterations": iterations.ITERATIONS,
    "memory": memory.MEMORY,
    "gradients": memory.GRADIENTS,
    "sharded": sharded.SHARDED,
    "startup": startup.STARTUP,
    "compiled-peers": startup.COMPILED_PEERS,
}
