import re
import tracemalloc

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from compiled_optim.devices import KINDS
from compiled_optim.tool.bench.shapes import shape_set
from compiled_optim.tool.demo import text
from compiled_optim.tool.demo.model import Transformer
from compiled_optim.tool.demo.recipes import our_muon, torch_muon_and_adamw
from compiled_optim.tool.demo.text import MAX_BYTES, WINDOW, read_tokens

TEXT = "Le café coûte 3 €, dit-il.\nThe quick brown fox jumps over the lazy dog.\n" * 3


def results(output):
    """Each table row's name, mapped to how it ran, its first loss and its final loss."""
    rows = re.findall(r"^(.+?)  +(\w+) +[\d.]+ s +[\d.]+ ms +([\d.]+) +([\d.]+)", output, re.M)
    return {name: (mode, float(first), float(final)) for name, mode, first, final in rows}


def test_compiled_training_learns_and_matches_its_peers(cli, monkeypatch, device, launched):
    monkeypatch.setenv("COMPILED_OPTIM_COMPILE", "1")
    code, out, err = cli("train", "--steps", 14, "--device", device)
    assert code == 0
    rows = results(out)
    assert [mode for mode, _, _ in rows.values()] == [
        "compiled",
        "eager",
        *["compiled", "ATen"] * 2,
    ]
    assert set(launched) == {"Lamb", "AdamW", "Muon"}
    assert all(final < first - 1 for _, first, final in rows.values())
    assert rows["Lamb"][2] == pytest.approx(rows["Lamb, compile=False"][2], abs=5e-3)
    assert rows["AdamW"][2] == pytest.approx(rows["torch AdamW, fused"][2], abs=5e-3)
    assert rows["Muon"][2] == pytest.approx(rows["torch Muon + AdamW"][2], abs=1e-2)
    assert "both Muons orthogonalize in" in out
    assert "step 14/14: Lamb loss" in err
    assert "\x1b" not in out + err


def test_precision_comparison_on_a_users_file(cli, eager, tmp_path, device):
    path = tmp_path / "[bold] notes :smile:.txt"
    path.write_text(TEXT, "cp1252")
    options = "--encoding", "cp1252", "--steps", 3, "--device", device
    code, out, _ = cli("train", path, "--precision", *options)
    assert code == 0
    assert f"{path} ({len(TEXT.encode())} bytes)" in " ".join(out.split())  # it may wrap
    rows = results(out)
    assert list(rows) == ["float32", "bfloat16, native", "bfloat16, default", "bfloat16, master"]
    assert all(final < first for _, first, final in rows.values())
    assert out.count("from float32's loss") == 3


def test_the_table_gives_adamws_speed_up_over_torchs_fused_step(cli, eager):
    _, out, _ = cli("train", "--steps", 2, "--device", "cpu")
    ours, ratio = re.search(r"^AdamW .* ([\d.]+) ms .* ([\d.]+)x *$", out, re.M).groups()
    theirs = re.search(r"^torch AdamW, fused .* ([\d.]+) ms", out, re.M)[1]
    assert float(ratio) == pytest.approx(float(theirs) / float(ours), rel=0.01, abs=0.01)


def test_torchs_pair_steps_the_blocks_matrices_by_muon_and_the_rest_by_adamw():
    model = Transformer()
    muon, adamw = (
        {param for group in optimizer.param_groups for param in group["params"]}
        for optimizer in torch_muon_and_adamw(model)
    )
    assert muon == {param for param in model.blocks.parameters() if param.dim() == 2}
    assert adamw == set(model.parameters()) - muon


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_both_muons_multiply_in_the_dtype_that_the_device_has(eager, monkeypatch, dtype):
    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if "mm" in operator.__name__:
                dtypes.add(result.dtype)
            return result

    monkeypatch.setattr(KINDS["cpu"], "has_bf16", lambda device: dtype == torch.bfloat16)
    weights = []
    for make_optimizers in (our_muon, torch_muon_and_adamw):
        torch.manual_seed(0)
        model = Transformer(width=16, layers=2)
        model(torch.arange(40)[None]).square().mean().backward()
        dtypes = set()
        for optimizer in make_optimizers(model):
            with Products():
                optimizer.step()
        assert dtypes == {dtype}
        weights.append([param for param in model.blocks.parameters() if param.dim() == 2])
    torch.testing.assert_close(*weights, rtol=0, atol=1e-6 if dtype == torch.float32 else 2e-4)


def test_the_model_has_the_blocks_of_the_nanogpt_set():
    blocks = shape_set("nanogpt")[2:-2]
    assert [p.numel() for p in Transformer().blocks.parameters()] == [s.numel() for s in blocks]


def test_the_shortest_text_and_the_fewest_steps(cli, eager, tmp_path):
    path = tmp_path / "short.txt"
    path.write_text("x" * WINDOW)
    code, out, _ = cli("train", path, "--steps", 2)
    assert (code, len(results(out))) == (0, 6)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, monkeypatch, encoding, newline, mark):
    monkeypatch.setattr(text, "_CHUNK_CHARACTERS", 1)
    path = tmp_path / "text.txt"
    path.write_text(mark + TEXT, encoding, newline=newline)
    assert bytes(read_tokens(path, encoding).tolist()) == TEXT.encode()


def test_a_byte_of_text_takes_little_more_than_a_byte(tmp_path):
    path = tmp_path / "text.txt"
    # One emoji makes Python keep a whole string in four bytes a character.
    path.write_text("🙂" + "a line of text\r\n" * 300_000, "utf-8", newline="")
    tracemalloc.start()
    try:
        tokens = read_tokens(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(tokens) == 4 + 15 * 300_000
    assert peak < 1.5 * len(tokens)


def test_a_file_past_the_limit_is_refused_unread(cli, tmp_path):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(MAX_BYTES + 1)  # all NUL, which reading would object to
    code, out, err = cli("train", tmp_path / "huge.txt")
    assert (code, out) == (2, "")
    assert "train takes up to 1,073,741,824 bytes" in err


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "No such file"),
        (b"", [], "is empty"),
        (b"\xef\xbb\xbf \r\n" + b" " * 100, [], "is empty"),
        (b"x" * (WINDOW - 1), [], f"too short: it has {WINDOW - 1} bytes"),
        (TEXT.encode("cp1252"), [], "--encoding"),
        (TEXT.encode("utf-16"), [], "--encoding"),
        (("plain " * 20).encode("utf-16-le"), [], "NUL bytes"),
        (TEXT.encode(), ["--encoding", "klingon"], "'klingon' is not a text encoding"),
        (TEXT.encode(), ["--steps", "0"], "must be at least 2"),
        (TEXT.encode(), ["--device", "tpu"], "choose from cpu"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(cli, tmp_path, content, options, message):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    code, out, err = cli("train", path, *options)
    assert (code, out) == (2, "")
    assert message in err


def test_the_model_cannot_see_the_byte_it_predicts():
    model, tokens = Transformer(), torch.arange(20)[None]
    changed = tokens.clone()
    changed[0, 10] = 99
    before, after = model(tokens), model(changed)
    torch.testing.assert_close(before[:, :10], after[:, :10])
    assert not torch.allclose(before[:, 10:], after[:, 10:])
