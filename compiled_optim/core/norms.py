"""Reads the norms that `rules/observers.py` keeps in an optimizer's state."""

from torch import Tensor
from torch.optim import Optimizer

from compiled_optim._torch import private
from compiled_optim.rules.observers import NORM_KEYS


def norms_of(optimizer: Optimizer) -> dict[str | int, dict[str, Tensor]]:
    if not any(group.get("track_norms") for group in optimizer.param_groups):
        raise RuntimeError("norms are kept only with track_norms=True")
    norms, first = {}, 0
    for group in optimizer.param_groups:
        params = group["params"]
        names = group.get("param_names", range(first, first + len(params)))
        first += len(params)
        if not group.get("track_norms"):
            continue
        for name, param in zip(names, params, strict=True):
            if NORM_KEYS["grad"] in (entry := optimizer.state.get(param, {})):
                norms[name] = {kind: entry[key] for kind, key in NORM_KEYS.items()}
    # The next step overwrites the state's own tensors.
    live = [norm for own in norms.values() for norm in own.values()]
    copies = iter(private.clone_each(live) if live else ())
    return {name: {kind: next(copies) for kind in own} for name, own in norms.items()}
