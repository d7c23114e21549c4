"""Run a function in a new Python process, for start-up times, peak memory and ranks."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

from perf.case import Case


def in_processes(
    function: Callable, case: Case, calls: Sequence[Sequence], env: Mapping[str, str] | None = None
) -> list[Any]:
    """`function(case, *arguments)` for each of `calls`, all at once. Values travel as JSON."""
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{index}.json") for index in range(len(calls))]
        processes = [
            subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    __name__,
                    function.__module__,
                    function.__name__,
                    json.dumps([astuple(case), arguments]),
                    file,
                ],
                env={**os.environ, **(env or {})},
                cwd=Path(__file__).parents[1],
            )
            for arguments, file in zip(calls, files, strict=True)
        ]
        try:
            # One rank's failure must not leave the others waiting in a collective.
            while None in (codes := [process.poll() for process in processes]) and not any(codes):
                time.sleep(0.1)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        if any(codes):
            raise RuntimeError(f"{function.__name__} failed in its process; exit codes {codes}")
        return [json.loads(file.read_text()) for file in files]


def in_process(function: Callable, case: Case, *arguments, env=None) -> Any:
    return in_processes(function, case, [arguments], env)[0]


if __name__ == "__main__":
    module, name, payload, output = sys.argv[1:]
    fields, arguments = json.loads(payload)
    result = getattr(importlib.import_module(module), name)(Case(*fields), *arguments)
    Path(output).write_text(json.dumps(result))
