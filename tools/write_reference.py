"""Write docs/reference.md from the docstrings, with griffe2md.

usage: python tools/write_reference.py [--check]     --check fails if the page is stale
"""

import pkgutil
import re
import sys
import textwrap
from pathlib import Path

import griffe
from griffe2md import render_object_docs

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "reference.md"
# Every other name of `__all__` goes in the section that has None.
SECTIONS = {
    "Switching and building": "enable convert create clip_grad_norm_ use_in_trainer profile",
    "Graphs and backward passes": "graphed capture_step step_in_backward",
    "Checkpoints": "LoadPlanner",
    "Optimizers": None,
    "Helpers of AGC and RescaleAdam": "unitwise_norm Scale Bias get_ordered_params",
    "Rules": "RuleOptimizer Step chain transforms",
}
# The methods that these classes add to those of every optimizer, or change.
METHODS = {
    "AdamWScheduleFree": ["train", "eval"],
    "RuleOptimizer": ["step", "state_dict"],
    "DeltaAdaGrad": ["step"],
    "RescaleAdam": ["step"],
    "OverlapSGD": ["init", "step", "accumulating", "remove_hooks"],
    "Adalite": ["init", "step", "accumulating", "remove_hooks"],
}
SHARED = "The [keywords that every optimizer takes](keywords.md)."
EXAMPLE = r'<details class="example".*?</summary>\s*(.*?)\s*</details>'
STYLE = {
    "show_root_full_path": False,
    "show_root_members_full_path": False,
    "show_object_full_path": False,
    "show_bases": False,
    "summary": False,
    # Else the page would depend on whether Black is installed.
    "line_length": 10_000,
}


def render(item, level, heading=None):
    """One object without its members."""
    target = item.final_target if item.is_alias else item
    function = target.members.get("__init__") if target.is_class else target
    parameters = getattr(function, "parameters", ())
    for parameter in parameters:
        if isinstance(name := parameter.default, griffe.ExprName):
            parameter.default = repr(pkgutil.resolve_name(name.canonical_path))
    for section in target.docstring.parsed:
        if section.kind in ("parameters", "attributes"):
            if {"extras", "track_norms"} & {parameter.name for parameter in parameters}:
                section.value.append(griffe.DocstringParameter("**extras", description=SHARED))
            for entry in section.value:
                entry.name, entry.annotation = f"`{entry.name}`", None
    style = STYLE | {"heading_level": level, "filters": ["!."]}
    text = render_object_docs(item, style | {"separate_signature": not item.is_attribute})
    text = re.sub(r"^#.*", f"{'#' * level} `{heading or item.name}`", text.strip(), count=1)
    # Attributes have no headings that their links could lead to.
    text = re.sub(r"\[(\S+)\]\(#\S+\)", r"\1", text)
    # griffe takes "Example:" for a note in Markdown, in which each ">>>" would begin a quotation.
    text = re.sub(EXAMPLE, r"**Example:**\n\n```pycon\n\1\n```", text, flags=re.DOTALL)
    return re.sub(r"```python\n(.*)\n+```", _wrapped, text)


def _wrapped(signature):
    return f"```text\n{textwrap.fill(signature[1], 100, subsequent_indent='    ')}\n```"


def render_members(owner, names=None, prefix=None):
    if names is None:
        own = (each for each in owner.members.values() if not each.is_alias)
        names = [each.name for each in own if each.is_public and each.docstring]
    return [render(owner[name], 4, f"{prefix or owner.name}.{name}") for name in names]


def reference():
    package = griffe.load(
        "compiled_optim",
        search_paths=[ROOT],
        docstring_parser="google",
        docstring_options={"warnings": False},
        allow_inspection=False,
    )
    placed = " ".join(filter(None, SECTIONS.values())).split()
    others = sorted((name for name in package.exports if name not in placed), key=str.lower)
    index, parts = [], []
    for title, listed in SECTIONS.items():
        names = listed.split() if listed else others
        index.append(f"- {title}: " + ", ".join(f"[{name}](#{name.lower()})" for name in names))
        parts.append(f"## {title}")
        if not listed:
            parts.append("### Members of every optimizer")
            parts += render_members(package["core.base.BaseOptimizer"], prefix="optimizer")
        for name in names:
            parts.append(render(package[name], 3))
            if name in (*METHODS, "Step", "transforms"):
                parts += render_members(package[name].final_target, METHODS.get(name))
    head = [
        "# Reference",
        "<!-- Written from the docstrings by tools/write_reference.py. Edit those. -->",
        "\n".join(index),
        package.docstring.value.split("\n\n", 1)[1],
    ]
    return re.sub(r"\n{3,}", "\n\n", "\n\n".join(head + parts)) + "\n"


if __name__ == "__main__":
    if sys.argv[1:] != ["--check"]:
        PAGE.write_text(reference(), encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != reference():
        sys.exit("docs/reference.md is stale: run python tools/write_reference.py")
