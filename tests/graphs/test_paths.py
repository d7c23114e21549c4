"""Two modules name the package's files by path, which a move would otherwise break in silence."""

from pathlib import Path

import compiled_optim
from compiled_optim.graphs import frames
from compiled_optim.graphs.fusion import program

PACKAGE = Path(compiled_optim.__file__).parent


def test_the_files_that_the_tracer_treats_specially_exist():
    named = frames._ENGINE + frames._IGNORED + frames._TRACED + frames._ENTRY
    ours = [Path(name) for name in named if name.startswith(str(PACKAGE))]
    assert ours
    assert [path for path in ours if not path.exists()] == []


def test_the_files_in_the_key_of_a_fused_update_exist():
    assert [name for name in program._ENTRY_SOURCES if not (PACKAGE / name).exists()] == []
