"""Reads 8-bit state in layouts that are not today's: format 1, bitsandbytes' and torchao's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_optim._torch import private
from compiled_optim.compiler.program import Program
from compiled_optim.compiler.states import StateSpec, shape_per
from compiled_optim.engine.storage.coded import Reader, kept_as
from compiled_optim.engine.storage.sharding import is_distributed, local_part

# Checks a saved tensor, by its key, and gives it as plain memory.
Take = Callable[[Any, StateSpec, str], Tensor]
_CODES = StateSpec("element", "element", torch.int8)


class TableCodes(NamedTuple):
    """`value = table[code]·scale`, in blocks of the flattened tensor with one of the `lengths`."""

    codes: Any
    table: Any
    scales: Any
    lengths: Sequence[int]


def format_1_keys(name: str) -> tuple[str, str]:
    return f"{name}_codes", f"{name}_scale"


def has_format_1(entry: Mapping[Any, Any]) -> bool:
    names = (key.removesuffix("_codes") for key in entry if isinstance(key, str))
    return any(key in entry and scale in entry for key, scale in map(format_1_keys, names))


def format_1_decoder(coded: Tensor, scales: Tensor) -> Reader:
    """`value = ±scale·(code/126)⁴`, with a float32 scale for each slice or row. ±127 is ±inf."""

    def read(part: slice) -> Tensor:
        root = coded[part].float() / 126
        values = root.sign() * root**4 * scales[part].to(root.device)
        return torch.where(root.abs() > 1, root * torch.inf, values)

    return read


def translate(entry: dict[str, Any], program: Program, param: Tensor, take: Take) -> None:
    """Replace such state in a copy of a saved entry by what the program keeps."""
    elementwise = [name for name, spec in program.states.items() if spec.per == "element"]
    readers: dict[str, Reader] = {}
    for name in (*elementwise, *program.coded):
        key, scale_key = format_1_keys(name)
        if key in entry and scale_key in entry:
            is_by_row = getattr(entry[scale_key], "shape", ()) == shape_per("row", param.shape)
            per = "row" if is_by_row else "slice"
            coded = take(entry.pop(key), _CODES, key)
            scales = take(entry.pop(scale_key), StateSpec(per, per, torch.float32), scale_key)
            readers[name] = format_1_decoder(local_part(coded, param), local_part(scales, param))
        elif isinstance(value := entry.get(name), TableCodes):
            value = value._replace(codes=take(entry.pop(name).codes, _CODES, name))
            readers[name] = _for_this_rank(_table_decoder(value, name), param)
        elif _is_torchaos(value, param):
            own: Any = private.local_shard(entry.pop(name))
            read = _table_decoder(
                TableCodes(own.codes, own.qmap, own.scale, [own.block_size]), name
            )
            readers[name] = read if is_distributed(value) else _for_this_rank(read, param)
    for name, read in readers.items():
        entry.update(kept_as(program, name, read, param))


def _is_torchaos(value: Any, param: Tensor) -> bool:
    """Its subclasses that this does not read, such as the 4-bit one, decode themselves whole."""
    if not isinstance(value, Tensor) or value.shape != param.shape:
        return False
    layouts = [(getattr(t, "device_mesh", 0), getattr(t, "placements", 0)) for t in (value, param)]
    is_placed = not is_distributed(value) or layouts[0] == layouts[1]
    return is_placed and type(private.local_shard(value)).__name__ == "OptimState8bit"


def _table_decoder(saved: TableCodes, key: str) -> Reader:
    coded, table, scales, lengths = saved
    fits = (n for n in lengths if getattr(scales, "shape", None) == (-(-coded.numel() // n),))
    length, width = next(fits, None), coded.shape[1:].numel()
    if length is None or getattr(table, "shape", None) != (256,) or coded.dtype != torch.uint8:
        raise ValueError(f"its {key!r} has no table and scales that fit its codes")

    def read(part: slice) -> Tensor:
        codes, first = coded[part], part.indices(len(coded))[0] * width
        places = torch.arange(first, first + codes.numel(), device=codes.device)
        return table[codes.long()] * scales[places // length].view(codes.shape)

    return read


def _for_this_rank(read: Reader, param: Tensor) -> Reader:
    return local_part(read(slice(None)), param).__getitem__ if is_distributed(param) else read
