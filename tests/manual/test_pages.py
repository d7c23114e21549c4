"""The manual's Python blocks run, each page's in order, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [*filter(blocks_of, PAGES)], ids=lambda page: page.name)
def test_the_code_runs_and_leaves_finite_weights(page, device, monkeypatch, tmp_path):
    monkeypatch.setenv("COMPILED_OPTIM_COMPILE", "0")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in blocks_of(page):
        if device.type == "cuda" or not block.startswith("# needs CUDA"):
            exec(compile(block, page.name, "exec"), namespace)
    assert all(torch.isfinite(p).all() for p in namespace["model"].parameters())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
