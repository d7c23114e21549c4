import stat

import pytest
import torch

from compiled_optim.backends import target
from compiled_optim.backends.store import Entry, Store
from compiled_optim.backends.target import Target, key_of

KEY, ENTRY = "0" * 32, Entry({"label": "SGD"}, {"library": bytes(range(256))})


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
    store, file = Store(tmp_path), tmp_path / f"{KEY}.zip"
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
    assert len(set(keys)) == len(keys)
