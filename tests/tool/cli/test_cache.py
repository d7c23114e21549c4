from dataclasses import replace

import pytest
import torch

from compiled_optim.engine import native
from compiled_optim.kernels import loader
from compiled_optim.kernels.build_queue import CompileError
from compiled_optim.kernels.store import Entry, Store
from compiled_optim.tool.bench.rules import RULES
from tests.kernels.processes import python, run
from tests.support import make_params

SHAPES = [
    (),
    (7,),
    (4096,),
    (9, 1),
    (1, 9),
    (6, 48),
    (6, 50),
    (4, 2, 9),
    (8, 4, 1, 1),
    (8, 1, 7, 7),
    (20, 3),
    (8, 4, 1, 3),
    (1, 5000),
    (2000, 3),
    (100, 100),
    (8, 8, 100),
    (64, 32, 3, 3),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("COMPILED_OPTIM_CACHE_DIR", str(tmp_path / "[red] store"))
    return tmp_path / "[red] store"


@pytest.fixture
def asked(monkeypatch):
    """The keys of the kernels that are waited for. Nothing is built."""
    keys = set()
    monkeypatch.setattr(loader, "start_building", lambda needs, label: [])
    monkeypatch.setattr(loader, "load", lambda needs, label: keys.update(n.key() for n in needs))
    for name in ("request", "fetch"):
        monkeypatch.setattr(native, name, lambda: None)
    return keys


def test_list_and_clear(cli, folder):
    assert cli("cache").out.split()[-6:] == ["0", "0", "KiB", "Folder:", *str(folder).split()]
    assert cli("cache", "clear").code == 0 and not folder.exists()
    entry = Entry({"label": "[bold]Mine", "target": "sm_90"}, {"library": bytes(10 * 1024)})
    for key in "ab":
        Store.open().write(key * 32, entry, checked=key == "a")
    for name in (f"{'c' * 32}.zip", f"{'c' * 32}.lock", "notes.zip"):
        (folder / name).touch()
    (folder / "tmp1.part").mkdir()

    rows = [line.split() for line in cli("cache").out.splitlines()]
    assert rows[1:4] == [
        ["[bold]Mine", "sm_90", "2", "20", "KiB"],
        ["damaged", "1", "0", "KiB"],
        ["total", "3", "20", "KiB"],
    ]
    assert cli("cache", "clear").out == f"Entries deleted from {folder}: 3\n"
    assert [file.name for file in folder.iterdir()] == ["notes.zip"]


@pytest.mark.slow
def test_a_built_store_serves_a_machine_with_no_compiler(folder):
    command = ("-m", "compiled_optim", "cache", "build", "sgd", "--device", "cpu")
    out = python(*command, store=folder).stdout
    assert "SGD" in out and "the tracker" in out and not list(folder.glob("*.new"))
    script = """
for options in ({}, {"momentum": 0.5}):
    p, opt = make(compile=True, **options)
    opt.step()
    check(p, opt)
"""
    run(script, folder, CXX=folder / "nowhere")


# One for each way in which kernels depend on shapes: not at all, on rows, on slices, on rows and
# columns, on whole matrices, and on the blocks of narrow state.
BY_SHAPE = [
    ("AdamW", None),
    ("SparseLamb", None),
    ("AGC", None),
    ("Adalite", None),
    ("Muon", None),
    ("AdamW", 16),
    ("AdamW", 8),
]
OTHERS = [
    pytest.param(*case, marks=pytest.mark.exhaustive)
    for case in [("SparseLamb", 8), *((name, None) for name in RULES)]
    if case not in BY_SHAPE
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "bits"), BY_SHAPE + OTHERS)
def test_build_covers_any_model(name, bits, cli, asked, device):
    flags = ["--device", device, "--option", f"state_bits={bits}"]
    assert cli("cache", "build", name.upper(), *flags).code == 0
    built = set(asked)
    for options in ({"lr": 0.1}, RULES[name].options):
        params = make_params(SHAPES, torch.float32, device)
        rule = replace(RULES[name], options=options)
        rule.optimizer(params, compile=True, state_bits=bits).prepare()
    assert asked == built and built


@pytest.mark.slow
def test_build_matches_a_run(cli, asked):
    flags = ["--dtype", "bfloat16", "--precision", "master", "--clip", "--option", "nesterov=True"]
    assert cli("cache", "build", "sgd", "--device", "cpu", *flags).code == 0
    built = set(asked)
    options = {"precision": "master", "max_grad_norm": 5.0, "nesterov": True, "compile": True}
    RULES["SGD"].optimizer(make_params(SHAPES, torch.bfloat16), **options).prepare()
    assert asked == built


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["[b]Shampoo"], "[b]Shampoo"),
        (["sgd", "--device", "tpu"], "unknown device"),
        (["sgd", "--option", "nesterov"], "NAME=VALUE"),
        (["sgd", "--option", "colour=red"], "colour"),
        (["rprop", "--option", "colour=red"], "colour"),
        (["adalite", "--clip"], "steps in backward"),
    ],
)
def test_bad_input(arguments, message, cli, asked):
    code, _, err = cli("cache", "build", *arguments)
    assert code == 2 and message in err


def test_a_folder_that_cannot_be_used(cli, folder):
    folder.mkdir()
    folder.chmod(0o777)
    for arguments in ([], ["build", "sgd"]):
        code, _, err = cli("cache", *arguments)
        assert code == 2 and "anyone may write" in err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sgd", "overlapsgd"])
def test_a_failed_build(name, cli, asked, monkeypatch):
    def fail(needs, label):
        raise CompileError("no C++ compiler was found")

    monkeypatch.setattr(loader, "load", fail)
    code, _, err = cli("cache", "build", name)
    assert code == 1 and err.endswith("error: no C++ compiler was found\n")
