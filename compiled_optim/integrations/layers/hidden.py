"""Tells the matrices of hidden layers from those at a model's input and output."""

from collections.abc import Collection

from torch import Tensor, nn

from .kinds import embedding_tables
from .matrices import CONVOLUTIONS, RECURRENT_LAYERS, LayerMatrix, layer_matrices
from .names import EMBEDDING, HEAD, ROUTER, ancestors, parent_of

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
# A convolution over no more channels than this embeds the raw signal.
_RAW_CHANNELS = 4


def hidden_matrices(model: nn.Module, head: Collection[Tensor] | None) -> set[Tensor]:
    """The weights that are surely those of hidden layers.

    `head` lists the tensors of the output layers. If it is None, they are guessed generously.
    """
    matrices = list(layer_matrices(model))
    others = embedding_tables(model) | _declared_outputs(model)
    others.update(_guess_outer_layers(model, matrices) if head is None else head)
    others.update(matrix.weight for matrix in matrices if _is_doubtful(matrix, model))
    return {matrix.weight for matrix in matrices} - others


def _is_doubtful(matrix: LayerMatrix, model: nn.Module) -> bool:
    """Whether it does not map one hidden space to another, wherever in the model it stands."""
    module = model.get_submodule(matrix.path)
    if isinstance(module, CONVOLUTIONS):
        return module.groups > 1 or 0 < matrix.inputs <= _RAW_CHANNELS or matrix.outputs == 1
    return _is_router(matrix, model) or 1 in (matrix.inputs, matrix.outputs)


def _is_router(matrix: LayerMatrix, model: nn.Module) -> bool:
    """A layer that is called a gate is a router only if there are experts beside it."""
    match = ROUTER.search(matrix.path)
    if match is None:
        return False
    parent = model.get_submodule(matrix.path[: match.start()])
    neighbours = [*parent.named_children(), *parent.named_parameters()]
    return any("expert" in name for name, _ in neighbours)


def _declared_outputs(model: nn.Module) -> set[Tensor]:
    """What Hugging Face models name as their output layer, also inside a wrapper."""
    found: set[Tensor] = set()
    for module in model.modules():
        head = getattr(module, "get_output_embeddings", lambda: None)()
        if isinstance(head, nn.Module):
            found.update(head.parameters())
    return found


def _guess_outer_layers(model: nn.Module, matrices: list[LayerMatrix]) -> set[Tensor]:
    """The layers around a model's repeated blocks, or if it has none, its embeddings and heads."""
    if blocks := _repeated_blocks(model, matrices):
        return {matrix.weight for matrix in matrices if blocks.isdisjoint(ancestors(matrix.path))}
    declared = _declared_outputs(model)
    heads = [each for each in matrices if each.weight in declared or HEAD.search(each.path)]
    embeddings = [each for each in matrices if EMBEDDING.search(each.path)]
    outer = [
        *heads,
        *embeddings,
        *_unembedding(model, matrices),
        *_last_layers(model, matrices, heads),
    ]
    return {matrix.weight for matrix in outer}


def _unembedding(model: nn.Module, matrices: list[LayerMatrix]) -> list[LayerMatrix]:
    """The last layer, if any, that maps an embedding's width back to its vocabulary."""
    sizes = {
        (module.embedding_dim, module.num_embeddings)
        for module in model.modules()
        if isinstance(module, nn.Embedding)
    }
    candidates = [matrix for matrix in matrices if (matrix.inputs, matrix.outputs) in sizes]
    return candidates[-1:]


def _last_layers(
    model: nn.Module, matrices: list[LayerMatrix], heads: list[LayerMatrix]
) -> list[LayerMatrix]:
    """Heads may stand side by side, so go backwards until a layer whose output a head can read."""
    found = []
    widths_read = {head.inputs for head in heads}
    for matrix in reversed(matrices):
        module = model.get_submodule(matrix.path)
        is_linear = not isinstance(module, CONVOLUTIONS + RECURRENT_LAYERS)
        if matrix.outputs in widths_read or (widths_read and not is_linear):
            break
        found.append(matrix)
        widths_read.add(matrix.inputs)
        # If one Sequential holds all layers, only its last can be a head.
        parent = matrix.path.rpartition(".")[0]
        holds_all = not parent or all(parent in ancestors(other.path) for other in matrices)
        if holds_all and isinstance(model.get_submodule(parent), nn.Sequential):
            break
    return found


def _repeated_blocks(model: nn.Module, matrices: list[LayerMatrix]) -> set[str]:
    """The paths of blocks, such as a transformer's.

    A block is a module in a container, whose class is repeated there and has a later layer that
    returns to the width which its first layer reads.
    """
    inside: dict[str, list[LayerMatrix]] = {}
    for matrix in matrices:
        for path in ancestors(matrix.path):
            inside.setdefault(path, []).append(matrix)

    candidates: dict[str, type] = {}
    block_classes = set()
    for path, (first, *later) in inside.items():
        parent = parent_of(model, path)
        cls = type(model.get_submodule(path))
        is_outer = HEAD.search(path) or EMBEDDING.search(path)
        if not isinstance(parent, _CONTAINERS) or cls in _CONTAINERS or is_outer:
            continue
        candidates[path] = cls
        if any(matrix.outputs == first.inputs for matrix in later) and _is_repeated(cls, parent):
            block_classes.add(cls)
    return {path for path, cls in candidates.items() if cls in block_classes}


def _is_repeated(cls: type, container: nn.Module) -> bool:
    """An encoder and a decoder in a Sequential are no blocks, but a list's only layer is one."""
    siblings = [type(child) for child in container.children()]
    return isinstance(container, nn.ModuleList) or siblings.count(cls) >= min(2, len(siblings))
