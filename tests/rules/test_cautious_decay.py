"""`cautious_decay` in AdamW and Lion: the undecayed step, and decay where that heads for 0."""

import pytest
import torch

import compiled_optim as co
from tests.support import make_grads, make_params, set_grads


@pytest.mark.parametrize("caution", [False, True])
@pytest.mark.parametrize(
    ("cls", "options"), [(co.AdamW, {}), (co.AdamW, {"maximize": True}), (co.Lion, {})]
)
def test_decay_acts_only_where_the_update_agrees(cls, options, caution):
    options = dict(options, lr=0.1, caution=caution, compile=False)
    params, others = make_params(), make_params()
    opt = cls(params, weight_decay=0.5, cautious_decay=True, **options)
    undecayed = cls(others, weight_decay=0, **options)
    for step in range(4):
        before = [q.detach().clone() for q in others]
        for each, tensors in ((opt, params), (undecayed, others)):
            set_grads(tensors, make_grads(tensors, step))
            each.step()
        for q, old in zip(others, before, strict=True):
            q.data -= 0.1 * 0.5 * old * ((old - q.data) * old >= 0)
        torch.testing.assert_close(params, others, rtol=0, atol=1e-12)


def test_adam_refuses_it_with_a_decay_that_is_part_of_the_gradient():
    with pytest.raises(ValueError, match="cautious_decay needs AdamW"):
        co.Adam(make_params(), cautious_decay=True, compile=False)
    with pytest.raises(ValueError, match="cautious_decay needs AdamW"):
        co.Adam([{"params": make_params(), "cautious_decay": True}], compile=False)
