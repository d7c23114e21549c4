"""Moves small weights into one buffer, if the user asks for that or if it pays.

It pays for equal tensors in a CPU's eager steps, which would else gather and scatter them.
"""

from collections import Counter
from collections.abc import Sequence

from compiled_optim.compiler.operands import WEIGHT
from compiled_optim.devices import kind_of

from .storage import memory
from .storage.slot import Slot


def flatten_weights(
    slots: Sequence[Slot], flatten: bool | None, will_compile: bool
) -> dict[int, str | None]:
    """Return, by the parameter's index, why each weight has stayed, or None if it has moved."""
    dtype, device = slots[0].program.dtypes[WEIGHT], slots[0].device
    has_streams = kind_of(device).has_streams
    equals = Counter(slot.layout for slot in slots)

    def why_staying(slot: Slot) -> str | None:
        if flatten is False:
            return "flatten is off"
        if flatten is None and (will_compile or has_streams or equals[slot.layout] == 1):
            return "nothing would be gained by moving it"
        return slot.why_unmovable()

    reasons = {slot.param_index: why_staying(slot) for slot in slots}
    if moving := [slot for slot in slots if slot.numel and not reasons[slot.param_index]]:
        buffers = memory.allocate([slot.layout for slot in moving], dtype, device, has_streams)
        memory.move([slot.param for slot in moving], buffers)
    return reasons
