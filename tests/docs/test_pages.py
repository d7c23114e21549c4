"""The manual's Python blocks run, each page's in order, and its links lead somewhere."""

import re

import pytest
import torch

import compiled_optim as co
from tests.docs.pages import PAGES, ROOT, SEVERAL_GPUS, blocks_of, run
from tests.integrations.common import one_worker

TRAINER = ROOT / "docs" / "trainer.md"
PLAIN = [page for page in PAGES if blocks_of(page) and page not in (SEVERAL_GPUS, TRAINER)]


@pytest.fixture(autouse=True)
def eagerly_in_a_new_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("COMPILED_OPTIM_COMPILE", "0")
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("page", PLAIN, ids=lambda page: page.name)
def test_the_code_steps_and_leaves_finite_weights(page):
    names = run(page)
    assert names["optimizer"].state
    assert all(torch.isfinite(p).all() for p in names["model"].parameters())


@pytest.mark.slow
@one_worker
def test_trainer_trains_adapters_with_muon_at_its_own_rate():
    from accelerate.state import AcceleratorState, GradientState

    try:
        optimizer = run(TRAINER)["trainer"].optimizer.optimizer
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
    assert isinstance(optimizer, co.Muon)
    assert {(g["use_muon"], g["initial_lr"]) for g in optimizer.param_groups} == {(True, 2e-4)}
    assert all("momentum_buffer_codes" in entry for entry in optimizer.state.values())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
