import tracemalloc

import pytest

from compiled_optim.tool.demo import text
from compiled_optim.tool.demo.text import read_tokens

TEXT = "Le café coûte 3 €, dit-il.\nThe quick brown fox jumps over the lazy dog.\n" * 3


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
