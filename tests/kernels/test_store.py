"""The folder in which kernels are kept, and the keys by which they are found."""

import errno
import fcntl
import stat
from unittest import mock

import pytest
import torch

from compiled_optim.kernels import loader, target
from compiled_optim.kernels.build_queue import CompileError, build_queue
from compiled_optim.kernels.store import Entry, Store
from compiled_optim.kernels.target import Target, key_of

KEY = "0" * 32
ENTRY = Entry({"label": "SGD"}, {"library": bytes(range(256))})


def test_a_new_folder_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("COMPILED_OPTIM_CACHE_DIR", str(tmp_path / "a/b c"))
    assert stat.S_IMODE(Store.open().folder.stat().st_mode) == 0o700


def test_a_folder_that_anyone_may_write_to_is_refused(tmp_path, monkeypatch):
    Store(tmp_path).write(KEY, ENTRY, checked=True)
    tmp_path.chmod(0o777)
    monkeypatch.setenv("COMPILED_OPTIM_CACHE_DIR", str(tmp_path))
    with pytest.warns(UserWarning, match="anyone may write"):
        assert Store.open().find(KEY) is None


def test_a_damaged_entry_is_missing_until_a_new_one_passes(tmp_path):
    store = Store(tmp_path)
    file = tmp_path / f"{KEY}.zip"
    store.write(KEY, ENTRY, checked=True)
    whole = file.read_bytes()
    for damaged in (b"", whole[:-1], whole[1:], whole.replace(b"abcdef", b"abcdeg")):
        file.write_bytes(damaged)
        assert store.find(KEY) is None
    store.write(KEY, ENTRY, checked=False)
    store.conclude(KEY, passed=False)
    assert store.find(KEY) is None
    store.write(KEY, ENTRY, checked=False)
    assert store.find(KEY) == (ENTRY, False)
    store.conclude(KEY, passed=True)
    assert store.find(KEY) == (ENTRY, True) and store.files() == [file]


def test_the_key_covers_the_machine_and_the_versions(monkeypatch):
    monkeypatch.setattr(target, "_environment", target._environment.__wrapped__)
    machines = [("cpu", "AVX512"), ("cpu", "AVX2"), ("cuda", "80"), ("cuda", "90")]
    keys = [key_of(Target(*machine), "stage") for machine in machines]
    avx2 = Target("cpu", "AVX2")
    keys.append(key_of(avx2, "another stage"))
    monkeypatch.setattr(torch, "__version__", "9.9")
    keys.append(key_of(avx2, "stage"))
    monkeypatch.setattr("compiled_optim.__version__", "9.9")
    keys.append(key_of(avx2, "stage"))
    # A free-threaded Python differs from the usual one only in this.
    monkeypatch.setattr(target.sysconfig, "get_config_var", lambda name: "cpython-314t")
    keys.append(key_of(avx2, "stage"))
    assert len(set(keys)) == len(keys)


def test_the_key_covers_the_version_of_ptxas(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(target, "_environment", target._environment.__wrapped__)
    ptxas = tmp_path / "ptxas"
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(ptxas))
    keys = []
    for release in ("12.8", "13.0", "12.8"):
        ptxas.write_text(f"#!/bin/sh\necho release {release}\n")
        ptxas.chmod(0o755)
        keys.append(key_of(Target("cuda", "90"), "stage"))
    assert keys[0] == keys[2] != keys[1]


def test_an_entry_that_the_driver_rejects_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setenv("COMPILED_OPTIM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(loader.KernelSpec, "key", lambda spec: KEY)
    rejection = RuntimeError("CUDA error in cuModuleLoadData: device kernel image is invalid")
    monkeypatch.setattr(loader.Kernel, "__init__", mock.Mock(side_effect=rejection))
    Store(tmp_path).write(KEY, ENTRY, checked=True)
    with pytest.raises(CompileError, match="image is invalid"):
        loader.load([loader.KernelSpec("stage", torch.device("cpu"))], "SGD")
    assert not Store(tmp_path).files() and not build_queue.is_known(KEY)


def test_without_locks_a_builder_waits_for_nobody(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(errno.ENOSYS, "no locks")))
    store = Store(tmp_path)
    with store.building(KEY), store.building(KEY):
        store.write(KEY, ENTRY, checked=True)
    assert store.find(KEY) == (ENTRY, True)
