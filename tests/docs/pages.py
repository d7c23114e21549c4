import re
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
# Its code needs ranks, so tests/distributed runs it.
SEVERAL_GPUS = ROOT / "docs" / "several-gpus.md"


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def run(page):
    """Run the page's blocks in order, and return the names that they leave."""
    namespace = {}
    for block in blocks_of(page):
        if torch.cuda.is_available() or not block.startswith("# needs CUDA"):
            exec(compile(block, page.name, "exec"), namespace)
    return namespace
