"""Runs a user's script in this process as `python script.py args` would."""

import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from types import ModuleType


def run_script(source: bytes, argv: list[str]) -> int:
    """The script's exit code. What it raises is printed as Python would print it."""
    path = Path(argv[0]).absolute()
    module = ModuleType("__main__")
    module.__file__ = str(path)
    saved = sys.argv, sys.path[:], sys.modules["__main__"]
    sys.argv, sys.modules["__main__"] = list(argv), module
    sys.path.insert(0, str(path.resolve().parent))
    try:
        # These undo the script's own changes of directory and streams.
        with chdir("."), redirect_stdout(sys.stdout), redirect_stderr(sys.stderr):
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        assert error.__traceback__ is not None
        own_frames = error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(own_frames), own_frames)
        return 1
    finally:
        sys.argv, sys.path[:], sys.modules["__main__"] = saved
    return 0
