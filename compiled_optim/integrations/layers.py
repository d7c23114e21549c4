"""Tells from a model's modules and shapes which tensors are the matrices of hidden layers."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_LISTS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
# A convolution over no more channels than this embeds the raw signal.
_RAW_CHANNELS = 4


def _words(*words: str) -> re.Pattern[str]:
    return re.compile(rf"(^|[._])({'|'.join(words)})([._]|$)", re.IGNORECASE)


_HEAD = _words("heads?", "classifier", "logits?", "unembed(ding)?")
_EMBEDDING = _words("emb(ed(ding)?s?)?")
_ROUTER = re.compile(r"(^|\.)(gate|router)(\.|$)")
_OFFSET = _words("bias(es)?", r"b\d?", "gains?", "gamma", "beta", "scales?", "log")
_INTO_EXPERT = _words("up", "gate", "in", r"wi\d?", "w1", "w3", "v1", "fc1?")
_OUT_OF_EXPERT = _words("down", "out", "wo", "w2", "fc2", "c_proj")


class _Matrix(NamedTuple):
    path: str
    weight: Tensor
    inputs: int
    outputs: int
    # How it is stored, as a group's "matrix_view" says it.
    view: str | None = None


def tables(model: nn.Module) -> set[Tensor]:
    found = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return {param for table in found for param in table.parameters()}


def vectors(model: nn.Module, shapes: Mapping[int, Sequence[int] | None]) -> set[Tensor]:
    """Scalars and vectors, also if shaped to broadcast. `shapes` replaces some, by their ids."""
    found: set[Tensor] = set()
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False):
            if name == "weight" and nn.parameter.is_lazy(param):
                continue
            shape = shapes.get(id(param)) or param.size()
            # A convolution's only filter may have such a shape too.
            is_padded = len(shape) > 2 and not hasattr(module, "kernel_size")
            if len(shape) < 2 or (is_padded and math.prod(shape) == max(shape)):
                found.add(param)
    return found


def offsets(model: nn.Module) -> set[Tensor]:
    """Biases and gains, also where they are stacked for each head or expert."""
    return vectors(model, {}) | {
        param
        for module in model.modules()
        for name, param in module.named_parameters(recurse=False)
        if "Norm" in type(module).__name__ or _OFFSET.search(name)
    }


def hidden_matrices(model: nn.Module, head: Collection[Tensor] | None) -> dict[Tensor, str | None]:
    """The weights that are surely those of hidden layers, each with its "matrix_view".

    Unless `head` lists the output layers' tensors, they are guessed generously.
    """
    matrices = list(_matrices(model))
    others = tables(model) | _named_outputs(model) | {*(head or ())}
    others |= _guessed_ends(model, matrices) if head is None else set()
    others |= {m.weight for m in matrices if _is_doubtful(m, model)}
    return {m.weight: m.view for m in matrices if m.weight not in others}


def stored_views(model: nn.Module) -> dict[Tensor, str | None]:
    """The "matrix_view" of every weight whose module tells it, hidden or not."""
    return {matrix.weight: matrix.view for matrix in _matrices(model)}


def _matrices(model: nn.Module) -> Iterator[_Matrix]:
    """The weights of linear maps, in the order in which the model declares them."""
    for path, module in model.named_modules():
        is_linear = hasattr(module, "in_features") and hasattr(module, "out_features")
        for name, weight in module.named_parameters(recurse=False):
            if nn.parameter.is_lazy(weight):
                if name == "weight" and (is_linear or isinstance(module, _CONVOLUTIONS)):
                    yield _Matrix(path, weight, -1, -1, None if is_linear else "filters")
            elif weight.dim() < 2 or _OFFSET.search(name):
                continue
            elif isinstance(module, _CONVOLUTIONS):
                view = "filters" if weight.dim() == 3 else None
                yield _Matrix(path, weight, module.in_channels, module.out_channels, view)
            elif weight.dim() == 3:
                yield from _experts(model, path, weight)
            elif weight.dim() == 2 and _is_conv1d(module):
                yield _Matrix(path, weight, weight.shape[0], weight.shape[1], "transposed")
            elif weight.dim() == 2 and (
                isinstance(module, nn.MultiheadAttention | nn.RNNBase | nn.RNNCellBase)
                or (is_linear and weight.shape == (module.out_features, module.in_features))
            ):
                yield _Matrix(path, weight, weight.shape[1], weight.shape[0])


def _is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, of which FSDP2 makes a subclass."""
    return any(cls.__name__ == "Conv1D" for cls in type(module).__mro__)


def _experts(model: nn.Module, path: str, weight: Tensor) -> Iterator[_Matrix]:
    """A stack of experts, if it can be told which of their sides is the input."""
    module, (_, first, second) = model.get_submodule(path), weight.shape
    if re.search("expert|moe", f"{path} {type(module).__name__}", re.IGNORECASE):
        is_transposed = _stores_inputs_first(module, _parent(model, path))
        if is_transposed:
            yield _Matrix(path, weight, first, second, "transposed_stacks")
        elif is_transposed is not None or first == second:
            yield _Matrix(path, weight, second, first)


def _stores_inputs_first(experts: nn.Module, around: nn.Module) -> bool | None:
    if isinstance(said := getattr(experts, "is_transposed", None), bool):
        return said
    routers = [p.shape for key, p in around.named_parameters() if _ROUTER.search(key)]
    for name, stack in experts.named_parameters(recurse=False):
        is_last = bool(_OUT_OF_EXPERT.search(name))
        if (
            stack.dim() == 3
            and len({*stack.shape[1:]}) == 2
            and (is_last or _INTO_EXPERT.search(name))
        ):
            # A router has a row for each expert, as long as the model is wide.
            for side, is_first in ((stack.shape[1], True), (stack.shape[2], False)):
                if (len(stack), side) in routers:
                    return is_first != is_last
    return None


def _is_doubtful(matrix: _Matrix, model: nn.Module) -> bool:
    """Whether it is no map between two hidden spaces, wherever it stands."""
    module = model.get_submodule(matrix.path)
    if isinstance(module, _CONVOLUTIONS):
        return module.groups > 1 or 0 < matrix.inputs <= _RAW_CHANNELS or matrix.outputs == 1
    if router := _ROUTER.search(matrix.path):
        around = model.get_submodule(matrix.path[: router.start()])
        if any(
            "expert" in name for name, _ in (*around.named_children(), *around.named_parameters())
        ):
            return True
    return 1 in (matrix.inputs, matrix.outputs)


def _named_outputs(model: nn.Module) -> set[Tensor]:
    """What Hugging Face models name as their output, also inside a wrapper."""
    heads = (getattr(m, "get_output_embeddings", lambda: None)() for m in model.modules())
    return {param for head in heads if isinstance(head, nn.Module) for param in head.parameters()}


def _guessed_ends(model: nn.Module, matrices: list[_Matrix]) -> set[Tensor]:
    """The layers around a model's repeated blocks; or if it has none, those that end it."""
    blocks = _blocks(model, matrices)
    if blocks:
        return {m.weight for m in matrices if blocks.isdisjoint(_ancestors(m.path))}
    sizes = {
        (m.embedding_dim, m.num_embeddings) for m in model.modules() if isinstance(m, nn.Embedding)
    }
    named = _named_outputs(model)
    heads = [m for m in matrices if m.weight in named or _HEAD.search(m.path)]
    ends = {m.weight for m in (*heads, *(m for m in matrices if _EMBEDDING.search(m.path)))}
    ends.update([m.weight for m in matrices if (m.inputs, m.outputs) in sizes][-1:])
    # Several heads may stand side by side: the last layers, up to one that a head could read.
    read = {head.inputs for head in heads}
    for matrix in reversed(matrices):
        module = model.get_submodule(matrix.path)
        is_plain = not isinstance(module, (*_CONVOLUTIONS, nn.RNNBase, nn.RNNCellBase))
        if matrix.outputs in read or (read and not is_plain):
            break
        ends.add(matrix.weight)
        read.add(matrix.inputs)
        around = matrix.path.rpartition(".")[0]
        is_all = all(not around or around in _ancestors(other.path) for other in matrices)
        if is_all and isinstance(model.get_submodule(around), nn.Sequential):
            break
    return ends


def _blocks(model: nn.Module, matrices: list[_Matrix]) -> set[str]:
    """Modules in a list that hold several layers, of a class that can return its input's width."""
    inside: dict[str, list[_Matrix]] = {}
    for matrix in matrices:
        for path in _ancestors(matrix.path):
            inside.setdefault(path, []).append(matrix)
    classes = {
        path: cls
        for path in inside
        if isinstance(_parent(model, path), _LISTS)
        and (cls := type(model.get_submodule(path))) not in _LISTS
        and not (_HEAD.search(path) or _EMBEDDING.search(path))
    }
    repeated = {
        cls
        for path, cls in classes.items()
        if any(later.outputs == inside[path][0].inputs for later in inside[path][1:])
        and _is_repeated(cls, _parent(model, path))
    }
    return {path for path, cls in classes.items() if cls in repeated}


def _is_repeated(cls: type, around: nn.Module) -> bool:
    """An encoder and a decoder in a Sequential are no blocks, but a list's only layer is one."""
    siblings = [type(child) for child in around.children()]
    return isinstance(around, nn.ModuleList) or siblings.count(cls) >= min(2, len(siblings))


def _ancestors(path: str) -> list[str]:
    parts = path.split(".") if path else []
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


def _parent(model: nn.Module, path: str) -> nn.Module:
    return model.get_submodule(path.rpartition(".")[0])
