"""Shapes on both sides of each size at which the engine changes course."""

from compiled_optim.devices import KINDS

# The float32 elements of a cache line.
LINE = 16
TILE = KINDS["cpu"].tilings["flat"].size


def around(size):
    return [size - 1, size, size + 1]


def shrink_thresholds(monkeypatch, device):
    """Let tensors of a few tiles take the paths of tensors of many thousand elements."""
    monkeypatch.setattr(KINDS[device.type], "large", TILE // 4)
    monkeypatch.setattr(KINDS[device.type], "piece", TILE // 2)


def tile_shapes():
    vectors = [(size,) for size in (*around(LINE), *around(TILE // 4), *around(TILE))]
    # Beyond 64 rows a column's sum has parts, and beyond 64 parts those have parts.
    tall = [(rows, 3) for rows in (*around(LINE), *around(64), *around(TILE // 4), 64 * 64 + 1)]
    wide = [(2, columns) for columns in (*around(256), *around(TILE // 4), TILE + 1)]
    return vectors + tall + wide + [(2, LINE)] * 3


def threshold_shapes(size):
    vectors = [(length,) for length in around(size)]
    matrices = [(rows, 64) for rows in around(size // 64)]
    return [*vectors, *matrices, (size // 63 + 1, 7, 3, 3), (5, size // 15 + 1, 3)]


def boundary_shapes(device):
    """Around a tile, a tensor that counts as large, and the piece that an eager step takes."""
    large = KINDS[device.type].large
    piece = KINDS[device.type].piece
    shapes = tile_shapes() + threshold_shapes(large)
    if piece <= 2**20:  # beyond that, only the tests with shrunken thresholds cut a tensor
        shapes += [(piece,), (piece + 1,), (piece // 64 + 1, 64), (piece // 63 + 1, 7, 3, 3)]
        shapes += [(piece // 128 - 1, 64)] * 3
    return shapes
