"""The specs of a user's model, named as `module:callable` or `file.py:callable`."""

import importlib
import runpy
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from .errors import BenchError
from .shapes import specs_from_tensors


def _find_factory(source: str, name: str) -> Callable[[], object]:
    if source.endswith(".py"):
        if not Path(source).is_file():
            raise BenchError(f"there is no file {source}")
        namespace = runpy.run_path(source)
    else:
        namespace = vars(importlib.import_module(source))
    if not callable(namespace.get(name)):
        valid = [key for key, value in namespace.items() if callable(value) and key[0] != "_"]
        raise BenchError(f"{source} has no callable {name!r}; it has {', '.join(valid) or 'none'}")
    return namespace[name]


def _build(factory: Callable[[], object]) -> object:
    try:
        with torch.device("meta"):  # takes no memory, so a model too large can still be refused
            return factory()
    except Exception:  # some factories need real values, such as those that load a checkpoint
        return factory()


def model_specs(reference: str) -> list[Tensor]:
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise BenchError(
            f"name the model as module:callable or file.py:callable, not {reference!r}"
        )
    # Imports resolve as they do under `python file.py` and `python -m module`.
    folder = str(Path(source).resolve().parent if source.endswith(".py") else Path.cwd())
    sys.path.insert(0, folder)
    try:
        model = _build(_find_factory(source, name))
    except BenchError:
        raise
    except Exception as error:
        raise BenchError(f"{reference} raised {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)

    if not isinstance(model, nn.Module):
        raise BenchError(f"{reference} returned {type(model).__name__}, not a torch.nn.Module")
    params = [param for param in model.parameters() if param.requires_grad]
    if any(isinstance(param, nn.UninitializedParameter) for param in params):
        raise BenchError(f"{reference} has lazy parameters; run a batch through it in the callable")
    if any(param.is_complex() for param in params):
        raise BenchError(f"{reference} has complex parameters, which bench does not measure")
    if not any(param.numel() for param in params):
        raise BenchError(f"{reference} has no trainable parameters")
    return specs_from_tensors(params)
