"""Puts a whole update in a graph, and keeps that graph true to the Python around it.

`decorator.py` and `step.py` are the entry points. Each folder imports only those listed above it:

- `watching/` traces one real call's Python, and logs the values that it reads and writes.
- `values/` describes a call's arguments, results and stored values, so a replay can rebuild them.
- `operations/` records a call's tensor operations, and finds those that no graph can hold.
- `observing/` runs a call under both, and concludes what a graph of it would depend on.
- `replay/` repeats recorded operations: in a CUDA graph, or one by one on a CPU.
- `fusion/` has Inductor compile recorded operations, for `compile=True`.
- `capture/` makes a graph of an observed call, and passes tensors in and out of its replays.
- `control/` decides for each call whether it is observed, captured, replayed or simply run.
"""

from .decorator import graphed
from .step import capture_step

__all__ = ["capture_step", "graphed"]
