"""The parts that together turn what Python does into entries of one log."""

from collections.abc import Callable

from torch import Tensor

from .attributes import Attributes
from .escapes import Escapes
from .items import Items
from .log import AccessLog
from .objects import Objects


class Watcher:
    """`on_tensor` is told of each tensor that code looks at, and says whether it is an old one."""

    def __init__(self, on_tensor: Callable[[Tensor], bool]) -> None:
        self.log = AccessLog()
        self.objects = Objects(self.log, on_tensor)
        self.escapes = Escapes(self.log, self.objects)
        self.attributes = Attributes(self.log, self.objects, self.escapes)
        self.items = Items(self.log, self.objects, self.escapes, self.attributes)

    def let_go(self) -> None:
        """After the call, keep nothing alive but what the log refers to."""
        self.objects.let_go()
        self.escapes.let_go()
