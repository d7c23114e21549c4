import torch

from compiled_optim.tool.bench.shapes import shape_set
from compiled_optim.tool.demo.model import Transformer


def test_the_model_has_the_blocks_of_the_nanogpt_set():
    blocks = shape_set("nanogpt")[2:-2]
    assert [p.numel() for p in Transformer().blocks.parameters()] == [s.numel() for s in blocks]


def test_the_model_cannot_see_the_byte_it_predicts():
    model, tokens = Transformer(), torch.arange(20)[None]
    changed = tokens.clone()
    changed[0, 10] = 99
    before, after = model(tokens), model(changed)
    torch.testing.assert_close(before[:, :10], after[:, :10])
    assert not torch.allclose(before[:, 10:], after[:, 10:])
