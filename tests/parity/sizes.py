"""Shapes on both sides of each size at which the engine changes course."""

from compiled_optim.engine import geometry
from compiled_optim.engine.geometry import BLOCK, TILE_ROWS


def around(size):
    return [size - 1, size, size + 1]


def shrink_thresholds(monkeypatch, device):
    """Let tensors of a few blocks take the paths of tensors of many thousand elements."""
    monkeypatch.setitem(geometry.LARGE, device.type, 4 * BLOCK)
    monkeypatch.setitem(geometry.EAGER_LAUNCH, device.type, 8 * BLOCK)


def block_shapes():
    vectors = [(size,) for size in (*around(BLOCK), *around(2 * BLOCK))]
    tall = [(rows, 3) for rows in (*around(TILE_ROWS), 2 * TILE_ROWS + 1)]
    wide = [(2, columns) for columns in around(BLOCK)]
    return vectors + tall + wide


def threshold_shapes(size):
    vectors = [(length,) for length in around(size)]
    matrices = [(rows, 64) for rows in around(size // 64)]
    return [*vectors, *matrices, (size // 63 + 1, 7, 3, 3), (5, size // 15 + 1, 3)]


def boundary_shapes(device):
    """With enough middling tensors that the small ones together overflow an eager launch."""
    large, launch = geometry.LARGE[device.type], geometry.EAGER_LAUNCH[device.type]
    shapes = block_shapes() + threshold_shapes(large)
    if launch <= 2**20:  # beyond that, only the tests with shrunken thresholds split a launch
        shapes += [(launch,), (launch + 1,), (launch // 64 + 1, 64), (launch // 63 + 1, 7, 3, 3)]
        shapes += [(large // 64 - 1, 64)] * (launch // large)
    return shapes
