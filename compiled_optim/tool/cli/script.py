"""Runs a user's script in this process as `python script.py args` or `python -m module` would."""

import runpy
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import chdir, suppress
from pathlib import Path
from types import ModuleType, TracebackType

from compiled_optim.tool.profiler.origins import is_user_code

from .errors import UsageError

# Runs the script as `__main__`.
ScriptMain = Callable[[], object]
_POLL_SECONDS = 0.05


def main_of_file(name: str) -> ScriptMain:
    path = Path(name).absolute()
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read the script {name}: {error.strerror}") from error

    def run() -> None:
        module = sys.modules["__main__"] = ModuleType("__main__")
        module.__file__ = str(path)
        sys.path.insert(0, str(path.resolve().parent))
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))

    return run


def main_of_module(name: str) -> ScriptMain:
    def run() -> None:
        sys.path.insert(0, str(Path.cwd()))
        try:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        except ImportError as error:
            if _scripts_frames(error) is None:
                raise UsageError(f"cannot run the module {name}: {error}") from error
            raise

    return run


def run_script(main: ScriptMain, argv: list[str]) -> int:
    """The script's exit code. What it raises is printed as Python would print it."""
    saved = sys.argv, sys.path[:], sys.modules["__main__"]
    sys.argv = list(argv)
    earlier = set(threading.enumerate())
    try:
        with chdir("."):  # undoes the script's own changes of directory
            try:
                return _exit_code(main)
            finally:
                if not isinstance(sys.exception(), KeyboardInterrupt):
                    _wait_for_threads(earlier)
    except KeyboardInterrupt:
        return 130
    finally:
        sys.argv, sys.path[:], sys.modules["__main__"] = saved


def _exit_code(main: ScriptMain) -> int:
    try:
        main()
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        with suppress(OSError, ValueError):  # the script may have closed it
            print(request.code, file=sys.stderr)
        return 1
    except UsageError:
        raise
    except Exception as error:
        frames = _scripts_frames(error)
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0


def _scripts_frames(error: Exception) -> TracebackType | None:
    """The traceback without the frames that started the script."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    return frames


def _wait_for_threads(earlier: set[threading.Thread]) -> None:
    """Wait, as Python does at exit, for the threads that go on running the user's code.

    Joining them all would hang on an idle pool, which only the real exit shuts down.
    """
    quiet_polls = 0
    while quiet_polls < 3:  # one may be starting, or between two tasks
        threads = [t for t in threading.enumerate() if not (t.daemon or t in earlier)]
        if not threads:
            return
        frames = sys._current_frames()
        stacks = [traceback.walk_stack(frames[t.ident]) for t in threads if t.ident in frames]
        is_busy = any(
            is_user_code(frame) or str(frame.f_globals.get("__name__")).startswith("torch.")
            for stack in stacks
            for frame, _ in stack
        )
        quiet_polls = 0 if is_busy else quiet_polls + 1
        time.sleep(_POLL_SECONDS)
