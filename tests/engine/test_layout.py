"""The package's layers, as docs/architecture.md draws them."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest

import compiled_optim as co

PACKAGE = Path(co.__file__).parent
PUBLIC = ("_torch", "devices", "rules", "runtime", "optimizers", "capture", "switch")
TOOLS = (*PUBLIC, "backends", "bench", "demo", "profiler", "cli", "")
MAY_IMPORT = {
    "rules": (),
    "_torch": (),
    "devices": (),
    "compiler": ("rules.step", "devices", "_torch"),
    "backends": ("compiler", "devices", "_torch"),
    "storage": ("compiler", "devices", "_torch"),
    "matrices": ("compiler", "storage", "devices", "_torch"),
    "runtime": ("compiler", "backends", "storage", "matrices", "devices", "_torch"),
    "checkpoints": ("compiler", "storage", "runtime", "devices", "_torch"),
    "backward": ("storage", "runtime", "devices", "_torch"),
    "optimizers": ("_torch", "devices", "rules", "runtime", "checkpoints", "backward"),
    "capture": ("_torch", "backends", "storage", "devices", "runtime", "optimizers", "switch"),
    "switch": ("_torch", "rules", "runtime", "optimizers"),
    **dict.fromkeys(("bench", "demo", "profiler", "cli"), TOOLS),
}
ENGINE = ("compiler", "backends", "storage", "matrices", "runtime", "checkpoints", "backward")


def files(layer):
    return sorted(PACKAGE.glob(f"{layer}/*.py")) or [PACKAGE / f"{layer}.py"]


def imports(file):
    """Every imported name in full, such as `compiled_optim.runtime.Engine`."""
    package = ".".join(file.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def ours(file):
    return [name.partition(".")[2] for name in imports(file) if name.startswith("compiled_optim")]


def test_every_layer_is_listed():
    found = {path.stem for path in PACKAGE.iterdir()} - {
        "__init__",
        "__main__",
        "__pycache__",
        "py",
    }
    assert found == MAY_IMPORT.keys()


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_run_downward(layer):
    allowed = tuple(f"{name}." for name in (layer, *MAY_IMPORT[layer]))
    wrong = [(f.name, n) for f in files(layer) for n in ours(f) if not f"{n}.".startswith(allowed)]
    assert not wrong


@pytest.mark.parametrize("layer", sorted(MAY_IMPORT.keys() - {*ENGINE}))
def test_the_engine_has_one_entry_point_and_keeps_its_plan(layer):
    for file in files(layer):
        assert not [name for name in ours(file) if re.match(r"runtime\.\w+\.", name)], file.name
        assert not re.search(r"\.plan\b", file.read_text("utf-8")), file.name


@pytest.mark.parametrize("layer", ENGINE)
def test_the_engine_knows_no_algorithm(layer):
    names = [name for name in co.__all__ if re.search("Ad[a]|SGD|Muon|SOAP|Lamb|LARS|AGC", name)]
    names += ["exp_avg", "previous_loss", "grad_norm", "skipped_steps", "steps_taken"]
    for file in files(layer):
        assert not re.findall("|".join(names), file.read_text("utf-8")), file.name


@pytest.mark.parametrize("layer", sorted(MAY_IMPORT.keys() - {"_torch"}))
def test_torchs_private_modules_stay_in_one_folder(layer):
    for file in files(layer):
        assert not [name for name in imports(file) if re.match(r"torch(\.\w+)*\._", name)], (
            file.name
        )
        assert not re.search(r"\btorch\._[a-zA-Z]", file.read_text("utf-8")), file.name
