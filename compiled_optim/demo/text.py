from pathlib import Path

import torch
from torch import Tensor

from compiled_optim.demo.model import CONTEXT

WINDOW = CONTEXT + 1


class TextError(ValueError):
    """A file that cannot be trained on."""


def python_documentation() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics.values())


def read_text(path: Path, encoding: str = "utf-8") -> str:
    advice = "If it is text, name its encoding, such as --encoding cp1252 or --encoding utf-16."
    try:
        text = path.read_text(encoding).removeprefix("\ufeff")
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror}") from error
    except LookupError as error:
        raise TextError(f"{encoding!r} is not a text encoding that Python knows") from error
    except UnicodeError as error:
        raise TextError(f"{path} is not {encoding} text ({error}). {advice}") from error
    if "\0" in text:
        raise TextError(f"{path} is not {encoding} text (it holds NUL bytes). {advice}")
    if not text.strip():
        raise TextError(f"{path} is empty")
    if (size := len(text.encode())) < WINDOW:
        raise TextError(f"{path} is too short: it has {size} bytes and training needs {WINDOW}")
    return text


def tokenize(text: str) -> Tensor:
    return torch.frombuffer(bytearray(text, "utf-8"), dtype=torch.uint8)


def sample_windows(tokens: Tensor, count: int, generator: torch.Generator) -> Tensor:
    windows = tokens.unfold(0, WINDOW, 1)
    return windows[torch.randint(len(windows), (count,), generator=generator)].long()
