"""The report that `profile` yields."""

from .advice import conclusion, remarks
from .findings import Findings


class Report(Findings):
    """What a profile found. Printing it gives the figures and the advice in sentences."""

    def __str__(self) -> str:
        if not self.optimizers:
            return "No optimizer took a step."
        lines = []
        for entry in self.optimizers:
            figures = ", ".join(f"{name} {value}" for name, value in entry.figures().items())
            lines.append(f"{entry.title}: {figures}")
        return "\n".join([*lines, *remarks(self), *conclusion(self)])
