"""The folder in which built kernels last from one process to the next.

An entry is a zip file, whose checksums show a truncated or damaged one. It is written as
`KEY.new`, and becomes `KEY.zip` once it has given the eager function's results.
"""

import contextlib
import functools
import io
import json
import os
import stat
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

_META = "meta.json"


class Entry(NamedTuple):
    meta: dict[str, Any]
    binaries: dict[str, bytes]


@functools.cache
def warn_once(message: str) -> None:
    """Python forgets what it has shown whenever a library touches the filters."""
    warnings.warn(message, stacklevel=2)


def location() -> Path:
    chosen = os.environ.get("COMPILED_OPTIM_CACHE_DIR") or platformdirs.user_cache_dir(
        "compiled_optim"
    )
    return Path(os.path.expanduser(chosen)).absolute()


def make_private(folder: Path) -> None:
    """Create the folder for this user alone, and refuse one that others can put code in."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_mode & stat.S_IWOTH:
        raise PermissionError(f"anyone may write to {folder}: run `chmod o-w` on it")
    if status.st_uid not in (0, os.getuid()):
        raise PermissionError(f"{folder} belongs to another user")


class Store(NamedTuple):
    """Without a folder it keeps nothing."""

    folder: Path | None

    @classmethod
    def open(cls) -> "Store":
        try:
            make_private(folder := location())
        except OSError as error:
            advice = "COMPILED_OPTIM_CACHE_DIR names another folder"
            warn_once(f"compiled_optim builds its kernels in every process: {error}; {advice}")
            return cls(None)
        return cls(folder)

    def find(self, key: str) -> tuple[Entry, bool] | None:
        """The entry, and whether it has been checked."""
        if self.folder is None:
            return None
        # Another process may rename it between two looks.
        for end in ("zip", "new", "zip"):
            # It may be missing, or damaged in any of the ways that zipfile reports.
            with contextlib.suppress(Exception):
                return unpack(self.folder / f"{key}.{end}"), end == "zip"
        return None

    def write(self, key: str, entry: Entry, *, checked: bool) -> None:
        """Raises OSError in a full or read-only folder, and leaves nothing behind."""
        if self.folder is None:
            return
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            for name, data in {_META: json.dumps(entry.meta).encode(), **entry.binaries}.items():
                archive.writestr(name, data)
        with tempfile.TemporaryDirectory(".part", dir=self.folder) as scratch:
            file = Path(scratch, key)
            file.write_bytes(packed.getvalue())
            file.chmod(0o644)
            file.replace(self.folder / f"{key}.{'zip' if checked else 'new'}")

    def conclude(self, key: str, *, passed: bool) -> None:
        """Approve a new entry, or drop one that has failed, even if it once passed."""
        if self.folder is not None:
            new, approved = (self.folder / f"{key}.{end}" for end in ("new", "zip"))
            with contextlib.suppress(OSError):
                if passed:
                    new.replace(approved)
                else:
                    new.unlink(missing_ok=True)
                    approved.unlink()

    @contextlib.contextmanager
    def building(self, key: str) -> Iterator[None]:
        """Keep other processes from building the same. A killed one gives its lock up.

        Where the file system has no such locks, both build, which does no harm.
        """
        import fcntl  # only builders come here, and Windows has none

        with contextlib.ExitStack() as stack:
            if self.folder is not None:
                with contextlib.suppress(OSError):
                    file = stack.enter_context(open(self.folder / f"{key}.lock", "ab"))
                    fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def files(self) -> list[Path]:
        """All that we have put there, and nothing else."""
        hexadecimal = "[0-9a-f]" * 32
        patterns = (*(f"{hexadecimal}.{end}" for end in ("zip", "new", "lock")), "tmp*.part")
        return sorted(f for p in patterns for f in self.folder.glob(p)) if self.folder else []


def unpack(file: Path) -> Entry:
    with zipfile.ZipFile(file) as archive:
        binaries = {name: archive.read(name) for name in archive.namelist()}
    return Entry(json.loads(binaries.pop(_META)), binaries)
