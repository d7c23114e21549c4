"""capture_step and graphed on two ranks. A rehearsal also replays the collectives of gloo."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import compiled_optim as co
from tests.distributed.common import gather, make_model, mesh, shard_model
from tests.distributed.ranks import ON_RANKS, WORLD
from tests.graphs.simulation import simulate_graphs
from tests.support import assert_identical

pytestmark = ON_RANKS


@contextlib.contextmanager
def simulated():
    with pytest.MonkeyPatch.context() as patch:
        yield simulate_graphs(patch)


def data(step, size=4):
    generator = torch.Generator().manual_seed(WORLD * step + dist.get_rank())
    return torch.randn(size, 5, generator=generator, dtype=torch.float64)


def loss_of(model, batch):
    return (model(batch[:, :4]) - batch[:, 4:]).square().mean()


def plain_step(loss_fn, opt, batch):
    opt.zero_grad()
    loss_fn(batch).backward()
    opt.step()


def average_by_hooks(model):
    def average(param):
        dist.all_reduce(param.grad.div_(WORLD))

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(average)
    return model


class Trainer:
    def __init__(self, wrap=DistributedDataParallel, helper=True, inner=False, **options):
        self.model = make_model()
        self.wrapped = wrap(self.model)
        self.opt = co.AdamW(self.model.parameters(), lr=0.01, compile=False)
        self.opt.prepare()
        self.step = functools.partial(plain_step, self.loss, self.opt)
        if helper:
            given = self.model if inner else self.wrapped
            self.step = co.capture_step(self.loss, given, self.opt, **options)

    def loss(self, batch):
        return loss_of(self.wrapped, batch)

    def run(self, sizes):
        """Return whether each call was a replay."""
        replayed = []
        for step, size in enumerate(sizes):
            before = getattr(self.step, "replays", 0)
            self.step(data(step, size))
            replayed.append(getattr(self.step, "replays", 0) - before)
        return replayed


def train_with_sizes(sizes, wrap, options):
    if wrap is average_by_hooks:
        options = {**options, "process_group": dist.group.WORLD}
    sizes = [pair[dist.get_rank()] for pair in sizes]
    plain = Trainer(wrap, helper=False)
    plain.run(sizes)
    with simulated():
        ours = Trainer(wrap, **options)
        counts = ours.run(sizes)
    assert_identical(gather(ours.opt), gather(plain.opt))
    return counts


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (DistributedDataParallel, {}),
        (DistributedDataParallel, {"inner": True}),
        (average_by_hooks, {}),
    ],
    ids=["ddp", "module-inside-ddp", "own-collectives"],
)
def test_a_new_batch_shape_on_one_rank_makes_all_capture(ranks, wrap, options):
    # Each rank has seen its half of (3, 2) before, but not in one capture.
    sizes = [(4, 4), (4, 4), (4, 2), (4, 4), (4, 2), (3, 4), (3, 2), (3, 2)]
    expected = [0, 1, 0, 1, 1, 0, 0, 1]
    assert ranks.run(train_with_sizes, sizes, wrap, options) == [expected] * WORLD


def test_all_ranks_drop_the_same_graph(ranks):
    sizes = [(4, size) for size in (1, 2, 3, 4, 5, 2, 1)]
    expected = [0, 0, 0, 0, 0, 1, 0]
    assert ranks.run(train_with_sizes, sizes, DistributedDataParallel, {}) == [expected] * WORLD


def move_a_weight(trainer):
    trainer.model[0].weight.data = trainer.model[0].weight.data.clone()


def use_a_tensor_lr(trainer):
    trainer.opt.param_groups[0]["lr"] = torch.tensor(0.01, dtype=torch.float64)


def change_on_one_rank(change):
    with simulated():
        ours, plain = Trainer(), Trainer(helper=False)
        for trainer in (plain, ours):
            trainer.run([4, 4])
            if dist.get_rank() == 1:
                change(trainer)
            counts = trainer.run([4, 4])
    assert_identical(gather(ours.opt), gather(plain.opt))
    return counts


@pytest.mark.parametrize("change", [move_a_weight, use_a_tensor_lr])
def test_a_stale_graph_on_one_rank_makes_all_capture(ranks, change):
    assert ranks.run(change_on_one_rank, change) == [[0, 1]] * WORLD


def wrap_after_capturing():
    with simulated():
        ours, plain = (Trainer(lambda model: model, helper) for helper in (True, False))
        for trainer in (ours, plain):
            trainer.run([4])
            trainer.wrapped = DistributedDataParallel(trainer.model)
            trainer.run([4, 4])
    assert_identical(gather(ours.opt), gather(plain.opt))


def test_ddp_may_come_after_the_first_capture(ranks):
    ranks.run(wrap_after_capturing)


def train_on_one_rank():
    with simulated():
        return Trainer(lambda model: model).run([4, 4]) if dist.get_rank() == 0 else None


def test_a_model_of_one_rank_waits_for_no_other(ranks):
    assert ranks.run(train_on_one_rank) == [[0, 1], None]


def accumulate(graphed, wrap, sizes):
    sizes = [sizes[dist.get_rank()]] * 3
    plain = Trainer(wrap, helper=False)
    plain.run(sizes)
    with simulated() if graphed else contextlib.nullcontext():
        ours = Trainer(wrap, accumulate=3)
        ours.run(sizes)
    torch.testing.assert_close(gather(ours.opt), gather(plain.opt))


@pytest.mark.parametrize("graphed", [False, True])
def test_ddp_accumulates_with_fewer_microbatches_on_one_rank(ranks, graphed):
    ranks.run(accumulate, graphed, DistributedDataParallel, (4, 2))


@pytest.mark.parametrize(
    "wrap",
    [shard_model, functools.partial(DistributedDataParallel, static_graph=True)],
    ids=["fsdp", "static-graph"],
)
def test_collectives_in_every_pass_need_every_microbatch(ranks, wrap):
    ranks.run(accumulate, False, wrap, (4, 3))
    for message in ranks.run(accumulate_too_few, wrap):
        assert "accumulate=3 needs at least as many examples, not 2" in message


def accumulate_too_few(wrap):
    with pytest.raises(ValueError) as caught:
        Trainer(wrap, accumulate=3).run([2])
    return str(caught.value)


def build_ddp_on_each_stream():
    with simulated() as streams:
        ours = Trainer()
        streams.tie(ours.model.parameters())
        with pytest.raises(RuntimeError, match=r"default CUDA stream.*DistributedDataParallel"):
            ours.run([4, 4])
        assert not streams.captured

        with torch.cuda.stream(torch.cuda.Stream()):
            ours = Trainer()
            streams.tie(ours.model.parameters())
        ours.run([4, 2])
        assert len(streams.captured) == 2


def test_ddp_is_captured_on_a_side_stream_and_refused_on_the_default_one(ranks):
    ranks.run(build_ddp_on_each_stream)


class Collectives(TorchDispatchMode):
    def __init__(self, streams):
        super().__init__()
        self._streams = streams
        self.before_capture = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d" and not self._streams.captured:
            self.before_capture.add(func.__name__)
        return func(*args, **(kwargs or {}))


def train_shards(helper):
    """Forward and backward are local here, so all the collectives are the step's."""
    weight = torch.randn(6, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    model = nn.ParameterList([distribute_tensor(weight, mesh(WORLD), [Shard(0)])])
    opt = co.Lamb(model.parameters(), lr=0.01, max_grad_norm=0.1, compile=False)

    def loss_fn(batch):
        return (batch @ model[0].to_local().T).square().mean()

    step = functools.partial(plain_step, loss_fn, opt)
    with simulated() as streams, Collectives(streams) as seen:
        step = co.capture_step(loss_fn, model, opt) if helper else step
        for number in range(4):
            step(data(number, 2 if (number, dist.get_rank()) == (2, 1) else 4))
    return gather(opt), seen.before_capture, len(streams.captured)


def test_a_sharded_steps_collectives_run_before_the_capture_and_change_nothing(ranks):
    for ours, plain in zip(*(ranks.run(train_shards, h) for h in (True, False)), strict=True):
        state, before, captures = ours
        assert_identical(state, plain[0])
        assert plain[1] and before >= {*plain[1], "alltoall_base_.default"}
        assert captures == 2


def train_graphed(wrap, sizes, move_at):
    sizes, results = [pair[dist.get_rank()] for pair in sizes], []
    group = dist.group.WORLD if wrap is average_by_hooks else None
    for is_graphed in (True, False):
        model = make_model()
        ran = []
        wrapped = wrap(model)
        opt = co.AdamW(model.parameters(), lr=0.01, compile=False)
        step = functools.partial(plain_step, functools.partial(loss_of, wrapped), opt)
        step = co.graphed(step, rehearse=True, process_group=group) if is_graphed else step
        for number, size in enumerate(sizes):
            if (number, dist.get_rank()) == (move_at, 1):
                model[0].bias.data = model[0].bias.data.clone()
            before = getattr(step, "replays", 0)
            step(data(number, size))
            ran.append(1 + before - getattr(step, "replays", 0))
        results.append((gather(opt), ran))
    assert_identical(results[0][0], results[1][0])
    return results[0][1]


@pytest.mark.parametrize(
    ("wrap", "first"), [(DistributedDataParallel, 11), (average_by_hooks, 3)], ids=["ddp", "own"]
)
def test_graphed_ranks_warm_up_and_capture_together(ranks, wrap, first):
    sizes = [(4, 4)] * (first + 3) + [(4, 2)] * 5 + [(4, 4)] * (first + 4)
    expected = [1] * (first + 1) + [0, 0] + [1, 1, 1, 1, 0] + [0] + [1] * (first + 1)
    one, other = ranks.run(train_graphed, wrap, sizes, first + 9)
    # What one rank sets up anew after the move may take one more call.
    assert one == other and one[:-2] == expected and one[-1] == 0


def rehearse_shards():
    model = shard_model(make_model())
    opt = co.AdamW(model.parameters(), lr=0.01, compile=False)
    step = co.graphed(lambda x: plain_step(lambda x: loss_of(model, x), opt, x), rehearse=True)
    with pytest.raises(RuntimeError, match=r"cannot replay code that frees.*FSDP"):
        for number in range(8):
            step(data(number))


def test_fsdp_warms_up_to_a_capture_that_a_rehearsal_refuses(ranks):
    ranks.run(rehearse_shards)


def train_compiled():
    results = []
    for is_compiled in (True, False):
        model = make_model()
        opt = co.AdamW(model.parameters(), lr=0.01, compile=False)
        loss = functools.partial(loss_of, DistributedDataParallel(model))
        step = functools.partial(plain_step, loss, opt)
        step = co.graphed(step, compile=True) if is_compiled else step
        for number in range(23):
            step(data(number))
        results.append((gather(opt), getattr(step, "replays", None)))
    torch.testing.assert_close(results[0][0], results[1][0])
    return results[0][1]


def test_ddp_is_compiled_around_its_collectives(ranks):
    assert ranks.run(train_compiled) == [10] * WORLD
