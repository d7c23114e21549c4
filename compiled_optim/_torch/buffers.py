"""Where modules keep their buffers."""

from typing import Any

from torch import nn

BufferKey = tuple[dict[str, Any], str]


def saved_buffers(model: nn.Module) -> list[BufferKey]:
    """The dict and key of each buffer that a state dict has. They do not keep the model alive."""
    return [
        (module._buffers, name)
        for module in model.modules()
        for name in module._buffers
        if name not in module._non_persistent_buffers_set
    ]
