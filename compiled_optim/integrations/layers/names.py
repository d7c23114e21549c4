"""The names that models usually give to their parts, and the paths of modules."""

import re

from torch import nn


def _words(*words: str) -> re.Pattern[str]:
    """Matches a name that has one of these words between dots or underscores."""
    return re.compile(rf"(^|[._])({'|'.join(words)})([._]|$)", re.IGNORECASE)


HEAD = _words("heads?", "classifier", "logits?", "unembed(ding)?")
EMBEDDING = _words("emb(ed(ding)?s?)?")
ROUTER = re.compile(r"(^|\.)(gate|router)(\.|$)")
OFFSET = _words("bias(es)?", r"b\d?", "gains?", "gamma", "beta", "scales?", "log")
INTO_EXPERT = _words("up", "gate", "in", r"wi\d?", "w1", "w3", "v1", "fc1?")
OUT_OF_EXPERT = _words("down", "out", "wo", "w2", "fc2", "c_proj")


def ancestors(path: str) -> list[str]:
    """For "a.b.c", the paths "a", "a.b" and "a.b.c"."""
    parts = path.split(".") if path else []
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


def parent_of(model: nn.Module, path: str) -> nn.Module:
    return model.get_submodule(path.rpartition(".")[0])
