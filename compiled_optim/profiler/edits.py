"""Rewrites the user's call. Where no edit is sure to run, these give none."""

import ast
import inspect
from collections.abc import Mapping
from typing import Any

from compiled_optim.profiler.equivalents import Equivalent
from compiled_optim.profiler.report import Edit
from compiled_optim.profiler.sites import Site, parse

PACKAGE = "compiled_optim"


def converted(site: Site, name: str | None) -> list[Edit]:
    """Have the call give ours: the class `name` where it names torch's, or else by `convert`."""
    if site.call is None or site.kind == "indirect":
        return []
    if site.kind == "trainer":
        return _with_import(site, _before_train(site, site.call))
    if site.kind == "named" and name:
        return _with_import(site, _replace(site, {site.call.func: name}))
    wrapped = f"{PACKAGE}.convert({_text(site, site.call)})"
    return _with_import(site, _replace(site, {site.call: wrapped}))


def with_keywords(site: Site, keywords: Mapping[str, Any]) -> list[Edit]:
    """Have the call pass `keywords`, whatever it passes now."""
    call = site.call
    if call is None or site.kind not in ("named", "computed"):
        return []
    given = {keyword.arg: keyword.value for keyword in call.keywords}
    changes: dict[Any, str] = {given[k]: repr(v) for k, v in keywords.items() if k in given}
    missing = {k: v for k, v in keywords.items() if k not in given}
    arguments = [*call.args, *call.keywords]
    if not arguments or sum(keyword.arg is None for keyword in call.keywords) > 1:
        return []
    if missing and None in given:
        # The dict may hold the same keyword, if only on another machine.
        pairs = ", ".join(f'"{k}": {v!r}' for k, v in missing.items())
        changes[given[None]] = f"{{**{_operand(site, given[None])}, {pairs}}}"
    elif missing:
        last: Any = max(arguments, key=lambda node: _span(node)[2:])
        if isinstance(last, ast.keyword) and last.value in changes:
            last = last.value
        pairs = ", ".join(f"{k}={v!r}" for k, v in missing.items())
        changes[last] = f"{changes.get(last, _text(site, last))}, {pairs}"
    edits = _replace(site, changes)
    # Inside an argument's own brackets, the new text would be part of that argument.
    return edits if _passes(apply(edits, site.source), call, keywords) else []


def with_class(
    site: Site, theirs: type, ours: Equivalent, options: Mapping[str, Any]
) -> list[Edit]:
    """Call `ours` with those arguments that it takes, and their other `options` spelled out."""
    call = site.call
    if call is None or site.kind != "named" or any(isinstance(a, ast.Starred) for a in call.args):
        return []
    signature, accepted = inspect.signature(theirs), ours.defaults
    kinds = {parameter.kind for parameter in signature.parameters.values()}
    if any(k.arg is None for k in call.keywords) or inspect.Parameter.VAR_POSITIONAL in kinds:
        return []
    given = dict(zip(signature.parameters, call.args, strict=False))
    given |= {str(keyword.arg): keyword.value for keyword in call.keywords}
    if "params" not in given:
        return []
    params = _text(site, given.pop("params"))
    texts = {k: _text(site, value) for k, value in given.items() if k in accepted}
    for k, value in options.items():
        if k not in texts and value != accepted[k]:
            if not _is_literal(repr(value)):
                return []
            texts[k] = repr(value)
    arguments = ", ".join([params, *(f"{k}={text}" for k, text in texts.items())])
    return _with_import(site, _replace(site, {call: f"{ours.name}({arguments})"}))


def apply(edits: list[Edit], source: str) -> str:
    lines = source.split("\n")
    for edit in reversed(edits):
        lines[edit.line - 1 : edit.line - 1 + len(edit.old)] = edit.new
    return "\n".join(lines)


def _text(site: Site, node: ast.AST) -> str:
    return ast.get_source_segment(site.source, node) or ""


def _operand(site: Site, node: ast.expr) -> str:
    is_atom = isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call | ast.Dict)
    return _text(site, node) if is_atom else f"({_text(site, node)})"


def _is_literal(text: str) -> bool:
    try:
        ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return False
    return True


def _passes(source: str, call: ast.Call, keywords: Mapping[str, Any]) -> bool:
    """Whether `source` parses, and the call that starts where `call` does has the keywords."""
    tree = parse(source)
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.Call) and _span(node.func) == _span(call.func):
            names = {keyword.arg for keyword in node.keywords}
            return None in names or names >= keywords.keys()
    return False


def _span(node: Any) -> tuple[int, int, int, int]:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def _replace(site: Site, changes: Mapping[Any, str]) -> list[Edit]:
    """One edit that gives each node its new text."""
    lines = [line.encode() for line in site.source.split("\n")]  # columns count bytes
    first, last = min(n.lineno for n in changes), max(n.end_lineno for n in changes)
    old = lines[first - 1 : last]
    text = b"\n".join(old)
    starts = [sum(len(line) + 1 for line in old[:index]) for index in range(len(old))]
    for node in sorted(changes, key=_span, reverse=True):
        start = starts[node.lineno - first] + node.col_offset
        end = starts[node.end_lineno - first] + node.end_col_offset
        text = text[:start] + changes[node].encode() + text[end:]
    return [Edit(first, [line.decode() for line in old], text.decode().split("\n"))]


def _before_train(site: Site, call: ast.Call) -> list[Edit]:
    """Trainer's own optimizer has its lr, betas and groups, and `train()` keeps one that exists."""
    callee, tree = call.func, parse(site.source)
    if tree is None or not (isinstance(callee, ast.Attribute) and callee.attr == "train"):
        return []
    if not all(isinstance(n, ast.Name | ast.Attribute | ast.Load) for n in ast.walk(callee)):
        return []
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr | ast.Assign | ast.Return) and _has_value(node, call):
            indent = site.source.split("\n")[node.lineno - 1][: node.col_offset]
            line = f"{indent}{PACKAGE}.convert({ast.unparse(callee.value)}.create_optimizer())"
            return [] if indent.strip() else [Edit(node.lineno, [], [line])]
    return []


def _has_value(statement: ast.Expr | ast.Assign | ast.Return, call: ast.Call) -> bool:
    return statement.value is not None and _span(statement.value) == _span(call)


def _with_import(site: Site, edits: list[Edit]) -> list[Edit]:
    tree = parse(site.source)
    if tree is None or not edits:
        return []
    earlier = [node for node in tree.body if _span(node)[2] < edits[0].line]
    imports = [node for node in earlier if isinstance(node, ast.Import | ast.ImportFrom)]
    names = [alias for node in imports if isinstance(node, ast.Import) for alias in node.names]
    if not any(alias.name == PACKAGE and alias.asname in (None, PACKAGE) for alias in names):
        after = imports or earlier
        edits = [Edit(_span(after[-1])[2] + 1 if after else 1, [], [f"import {PACKAGE}"]), *edits]
    return edits if parse(apply(edits, site.source)) else []
