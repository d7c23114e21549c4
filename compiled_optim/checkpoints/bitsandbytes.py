"""Gives a checkpoint of bitsandbytes' Adam or AdamW the keys that ours have."""

from collections.abc import Mapping
from typing import Any

from .other_codes import TableCodes

# Its newer releases put their tensors under this key, and its older ones had longer blocks.
_WRAPPED, _BLOCKS = "__bnb_optimizer_quant_state__", (256, 2048, 4096)
# Those of its LAMB, and of its former codes without blocks. Such state stays, and is refused.
_OTHER_KEYS = ("unorm_vec", "max1")


def translated(checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
    state = checkpoint["state"]
    entries = {key: _moments(entry) for key, entry in state.items() if _is_adams(entry)}
    if not entries:
        return checkpoint
    # Its Adam decays the weights as its AdamW does, and no option says so.
    groups = [{**group, "decoupled_weight_decay": True} for group in checkpoint["param_groups"]]
    return {**checkpoint, "state": {**state, **entries}, "param_groups": groups}


def _unwrapped(entry: Mapping[str, Any]) -> dict[str, Any]:
    flat = dict(entry)
    return {**flat.pop(_WRAPPED), **flat} if isinstance(flat.get(_WRAPPED), Mapping) else flat


def _is_adams(entry: Any) -> bool:
    keys = _unwrapped(entry).keys() if isinstance(entry, Mapping) else set()
    return keys >= {"state1", "state2"} and keys.isdisjoint(_OTHER_KEYS)


def _moments(saved: Mapping[str, Any]) -> dict[str, Any]:
    entry = _unwrapped(saved)
    for number, name in ((1, "exp_avg"), (2, "exp_avg_sq")):
        values, table, scales = (
            entry.pop(f"{k}{number}", None) for k in ("state", "qmap", "absmax")
        )
        # It leaves small tensors wide.
        entry[name] = values if table is None else TableCodes(values, table, scales, _BLOCKS)
    return entry
