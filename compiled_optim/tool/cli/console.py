"""Terminal output that every command shares. Piped output is plain text."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

PIPED_WIDTH = 160


def make_console(*, stderr: bool = False) -> Console:
    """A console that reads no markup, so users' text needs no escaping. Style with `Text`."""
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = PIPED_WIDTH
    return console


def make_table(console: Console, *headers: str, title: str | None = None, left: int = 1) -> Table:
    """A table whose first `left` columns hold text and the others figures."""
    table = Table(
        title=title,
        title_justify="left",
        box=box.SIMPLE_HEAD if console.is_terminal else None,
        pad_edge=False,
    )
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < left else "right", overflow="fold")
    return table


class ShowProgress(Protocol):
    def __call__(self, text: str, advance: int = 0, *, log: bool = True) -> None: ...


@contextmanager
def progress(total: int | None = None) -> Iterator[ShowProgress]:
    """Yield `show(text, advance=0, log=True)`, which shows progress on standard error.

    A terminal gets one live bar. A pipe gets a line for each call with `log=True`.
    """
    console = make_console(stderr=True)
    live = console.is_terminal and not console.is_dumb_terminal
    bar = Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        # Each redraw takes the GIL from whatever is being timed.
        refresh_per_second=4,
        disable=not live,
    )
    task = bar.add_task("", total=total)

    def show(text: str, advance: int = 0, *, log: bool = True) -> None:
        bar.update(task, description=text, advance=advance)
        if log and not live:
            console.print(text, soft_wrap=True)

    with bar:
        yield show
