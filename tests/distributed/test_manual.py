"""The manual's page on several GPUs, on two ranks that are running already."""

import os
from unittest import mock

import torch.distributed as dist

from tests.distributed.ranks import ON_RANKS
from tests.docs import pages

pytestmark = ON_RANKS


def run_page():
    running = dict.fromkeys(("init_process_group", "destroy_process_group"), mock.DEFAULT)
    eagerly = mock.patch.dict(os.environ, COMPILED_OPTIM_COMPILE="0")
    with mock.patch.multiple(dist, **running), eagerly:
        names = pages.run(pages.SEVERAL_GPUS)
    squares = sum(p.grad.full_tensor().square().sum() for p in names["model"].parameters())
    return float(names["optimizer"].grad_norm / squares.sqrt())


def test_every_rank_has_the_norm_of_the_whole_model(ranks):
    assert [round(ratio, 4) for ratio in ranks.run(run_page)] == [1, 1]
