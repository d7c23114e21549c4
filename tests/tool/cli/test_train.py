import re

import pytest

from compiled_optim.tool.demo.text import MAX_BYTES, WINDOW

TEXT = "Le café coûte 3 €, dit-il.\nThe quick brown fox jumps over the lazy dog.\n" * 3


def results(output):
    """Each table row's name, mapped to how it ran, its first loss and its final loss."""
    rows = re.findall(r"^(.+?)  +(\w+) +[\d.]+ s +[\d.]+ ms +([\d.]+) +([\d.]+)", output, re.M)
    return {name: (mode, float(first), float(final)) for name, mode, first, final in rows}


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_shortest_text_and_the_fewest_steps_still_give_speed_ups(cli, eager, tmp_path):
    path = tmp_path / "short.txt"
    path.write_text("x" * WINDOW)
    code, out, _ = cli("train", path, "--steps", 2)
    assert (code, len(results(out))) == (0, 6)

    ours, ratio = re.search(r"^AdamW .* ([\d.]+) ms .* ([\d.]+)x *$", out, re.M).groups()
    theirs = re.search(r"^torch AdamW, fused .* ([\d.]+) ms", out, re.M)[1]
    assert float(ratio) == pytest.approx(float(theirs) / float(ours), rel=0.01, abs=0.01)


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
