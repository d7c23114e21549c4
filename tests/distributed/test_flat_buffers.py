"""Frameworks that put one flat buffer in place of a group's parameters."""

import importlib.util

import pytest
import torch
import torch.distributed as dist

import compiled_optim as co
from tests.distributed.common import make_model
from tests.distributed.ranks import ON_RANKS
from tests.support import make_params
from tests.table import BY_NAME

pytestmark = ON_RANKS


def replace_parameters(opt, tensor):
    tensor.grad = torch.ones_like(tensor)
    opt.param_groups[0]["params"] = [tensor]


@pytest.mark.parametrize("name", ["lamb", "soap", "adafactor", "agc-sgd", "lars-torch-sgd"])
def test_a_rule_that_needs_whole_tensors_is_refused_before_it_writes(name):
    opt = BY_NAME[name].build(make_params([(4, 3), (4,)]))
    flat = torch.ones(16, requires_grad=True)
    replace_parameters(opt, flat)
    with pytest.raises(ValueError, match=r"needs whole tensors.*flat buffer"):
        opt.step()
    assert (flat == 1).all()


@pytest.mark.parametrize(
    "tensor",
    [torch.ones(4, requires_grad=True), torch.nn.Parameter(torch.ones(9))],
    ids=["master copy", "resized"],
)
def test_one_vector_may_take_the_place_of_another(tensor):
    opt = co.Lamb(make_params([(4,)]), compile=False)
    replace_parameters(opt, tensor)
    opt.step()
    assert (tensor < 1).all()


def weight_under_deepspeed(cls, stage, cache):
    with pytest.MonkeyPatch.context() as patch:
        rank = str(dist.get_rank())
        variables = dict(DS_ACCELERATOR="cpu", TRITON_CACHE_DIR=cache, RANK=rank, LOCAL_RANK=rank)
        for name, value in dict(variables, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1").items():
            patch.setenv(name, value)
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # so nothing is built
        model = make_model(torch.float32)
        zero = dict(stage=stage, reduce_bucket_size=1000, allgather_bucket_size=1000)
        config = dict(
            train_batch_size=4, zero_optimization=zero, zero_allow_untested_optimizer=True
        )
        opt = cls(model.parameters(), lr=0.01, compile=False)
        try:
            engine, *_ = deepspeed.initialize(model=model, optimizer=opt, config=config)
            for _ in range(2):
                engine.backward(engine(torch.randn(2, 4)).square().mean())
                engine.step()
        except ValueError as error:
            return str(error)
        with deepspeed.zero.GatheredParameters([model[0].weight]):
            return model[0].weight.detach().clone()


@pytest.mark.deepspeed
@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="DeepSpeed is not installed")
def test_under_deepspeed_zero_a_rule_is_right_or_refused(ranks, tmp_path):
    expected = ranks.run(weight_under_deepspeed, co.AdamW, 0, str(tmp_path))
    for stage in (2, 3):
        found = ranks.run(weight_under_deepspeed, co.AdamW, stage, str(tmp_path))
        torch.testing.assert_close(found, expected)
        for cls in (co.Lamb, co.SOAP):
            for message in ranks.run(weight_under_deepspeed, cls, stage, str(tmp_path)):
                assert message.startswith(cls.__name__) and "DeepSpeed" in message
    ranks.stop()  # DeepSpeed has patched torch there
