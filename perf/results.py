"""One JSON file for each kind of device, and the tables and chart that are made from them."""

import json
from dataclasses import asdict
from pathlib import Path

from compiled_optim.tool.bench.machine import machine_line
from compiled_optim.tool.bench.report import markdown_table
from perf.case import Case, Row
from perf.chart import draw_chart
from perf.suites import SUITES

HEADERS = ("rule", "set", "measure", "measured", "target", "verdict", "from")


def cells(rule: str, set_name: str, row: Row) -> list[str]:
    return [rule, set_name, row.measure, row.show(row.value), row.target, row.verdict, row.detail]


def save(folder: Path, machine: dict[str, str], suite: str, case: Case, rows: list[Row]) -> None:
    """Replace this case's rows. Rows from other hardware or versions are dropped, not mixed in."""
    file = folder / f"{case.device.type}.json"
    document = json.loads(file.read_text()) if file.exists() else {}
    if document.get("machine") != machine:
        document = {"machine": machine, "suites": {}}
    by_set = document["suites"].setdefault(suite, {}).setdefault(case.rule_name, {})
    by_set[case.set] = [asdict(row) for row in rows]
    folder.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(document, indent=1) + "\n")


def _rows(document: dict, suite: str) -> list[tuple[str, str, Row]]:
    return [
        (rule, set_name, Row(**fields))
        for rule, by_set in document["suites"].get(suite, {}).items()
        for set_name, rows in by_set.items()
        for fields in rows
    ]


def render(folder: Path) -> None:
    parts, panels = ["# Results", "Written by `python -m perf`.", "![Speed-ups](chart.svg)"], {}
    parts.append(
        "Times compare only within a row, whose contenders took turns. Between rows a shared "
        "host's memory bandwidth can change twofold, and the time of every large step with it."
    )
    if (folder / "convergence.md").exists():
        parts.append("[Training with 16-bit and 8-bit state](convergence.md) has its own page.")
    for kind in ("cpu", "cuda"):
        if not (file := folder / f"{kind}.json").exists():
            continue
        document = json.loads(file.read_text())
        parts += [f"## {kind.upper()}", machine_line(document["machine"])]
        bars = panels[f"{kind.upper()}: {document['machine']['device']}"] = []
        for name, suite in SUITES.items():
            if rows := _rows(document, name):
                table = markdown_table(HEADERS, [cells(*row) for row in rows])
                parts += [f"### {suite.title}", f"`python -m perf {name} --device {kind}`", table]
                bars += [
                    (f"{rule}, {set_name}", row) for rule, set_name, row in rows if row.charted
                ]
    (folder / "README.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    (folder / "chart.svg").write_text(draw_chart(panels), encoding="utf-8")
