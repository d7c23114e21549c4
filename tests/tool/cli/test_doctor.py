import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from compiled_optim.tool.cli.checks import CheckFailed, check_parity


@pytest.mark.slow
def test_a_working_machine_passes_whatever_the_default_mode(cli, eager, launched):
    code, out, _ = cli("doctor", "--device", "cpu")
    assert code == 0, out
    assert re.findall(r"  (ok|FAILED|skipped)  ", out) == ["ok"] * 4 + ["skipped"] * 2
    assert set(launched) == {"Lamb", "AdamW"}


@pytest.mark.slow
@pytest.mark.cuda
def test_cuda_adds_triton_and_capture(cli):
    code, out, _ = cli("doctor")
    assert code == 0, out
    for check in ("Triton", "AdamW captured", "Lamb captured"):
        assert re.search(rf"{check} +ok", out)


@pytest.mark.slow
def test_a_missing_compiler_fails_and_says_so(tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "compiled_optim", "doctor", "--device", "cpu"],
        env=os.environ | {"CXX": str(tmp_path / "missing")},
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert re.search(r"C\+\+ compiler +FAILED .*install", result.stdout, re.I)
    assert re.search(r"Lamb against eager +skipped", result.stdout)
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_the_parity_check_notices_a_slightly_wrong_optimizer():
    wrong = partial(torch.optim.AdamW, eps=1e-3)
    with pytest.raises(CheckFailed, match="updates differ"):
        check_parity(torch.device("cpu"), wrong, torch.optim.AdamW)


def test_an_unknown_command_lists_the_valid_ones(cli):
    code, _, err = cli("docter")
    assert code == 2
    assert all(name in err for name in ("train", "profile", "bench", "doctor"))
