"""The text that the demo trains on, as a tensor of bytes."""

from pathlib import Path

import torch
from torch import Tensor

from .model import CONTEXT

WINDOW = CONTEXT + 1
# A run of a million steps would see no more.
MAX_BYTES = 2**30
_CHUNK_CHARACTERS = 2**16


class TextError(ValueError):
    """A file that cannot be trained on."""


def python_documentation() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics.values())


def read_tokens(path: Path, encoding: str = "utf-8") -> Tensor:
    """Return the file's text as UTF-8 bytes.

    It is read in chunks, because a Python string may take four bytes for each character.
    """
    advice = "If it is text, name its encoding, such as --encoding cp1252 or --encoding utf-16."
    data = bytearray()
    is_blank = True
    try:
        _require_small(path, path.stat().st_size)
        with path.open(encoding=encoding) as file:
            while chunk := file.read(_CHUNK_CHARACTERS):
                if not data:
                    chunk = chunk.removeprefix("\ufeff")  # a byte order mark
                if "\0" in chunk:
                    raise TextError(f"{path} is not {encoding} text (it holds NUL bytes). {advice}")
                data += chunk.encode()
                is_blank = is_blank and not chunk.strip()
                _require_small(path, len(data))  # a pipe's size is not known in advance
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror}") from error
    except LookupError as error:
        raise TextError(f"{encoding!r} is not a text encoding that Python knows") from error
    except UnicodeError as error:
        # The whole message would give a position within the chunk, not the file.
        cause = getattr(error, "reason", error)
        raise TextError(f"{path} is not {encoding} text ({cause}). {advice}") from error
    if is_blank:
        raise TextError(f"{path} is empty")
    if len(data) < WINDOW:
        raise TextError(
            f"{path} is too short: it has {len(data)} bytes and training needs {WINDOW}"
        )
    return torch.frombuffer(data, dtype=torch.uint8)


def _require_small(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise TextError(
            f"{path} is too large: train takes up to {MAX_BYTES:,} bytes of text. "
            "Give it a part, such as the output of `head -n 1000000`."
        )


def tokenize(text: str) -> Tensor:
    return torch.frombuffer(bytearray(text, "utf-8"), dtype=torch.uint8)


def sample_windows(tokens: Tensor, count: int, generator: torch.Generator) -> Tensor:
    windows = tokens.unfold(0, WINDOW, 1)
    return windows[torch.randint(len(windows), (count,), generator=generator)].long()
