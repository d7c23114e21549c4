"""Where weights and state lie on a device with streams, which the CPU plays here."""

import pytest
import torch

import compiled_optim as co
from compiled_optim.engine.runner import Runner
from tests.engine.models import loss_of, make_model, train
from tests.support import (
    MODES,
    assert_identical,
    make_grads,
    make_params,
    run_steps,
    set_grads,
    snapshot,
)
from tests.table import over

pytestmark = pytest.mark.xdist_group("Adam")


def test_where_there_are_streams_each_state_tensor_has_memory_of_its_own(streams):
    """`record_stream` ignores a slice of a storage, and saving a view saves all of its buffer."""
    params = make_params([(4, 4)] * 3, torch.float32)
    opt = co.AdamW(params, compile=False)
    set_grads(params, make_grads(params, 0))
    opt.step()
    state = [tensor for entry in opt.state.values() for tensor in entry.values()]
    assert len(state) == 9
    for tensor in state:
        assert tensor.untyped_storage().resizable()
        assert tensor.untyped_storage().nbytes() == tensor.nbytes


@over(["adamw", "adafactor"])
@pytest.mark.parametrize("options", [{}, {"state_bits": 8}], ids=str)
def test_eager_steps_still_take_equal_tensors_together_there(config, options, request):
    def run():
        params = make_params([(4, 128)] * 3 + [(7,)] * 2, torch.float32)
        opt = config.build(params, False, **options)
        run_steps(config, opt, params, range(3))
        cohorts = opt._engine.plan.cohorts
        return snapshot(opt), [len(cohort.passes._pieces) for cohort in cohorts]

    flat, pieces = run()
    request.getfixturevalue("streams")
    apart, pieces_there = run()
    assert_identical(apart, flat)
    assert pieces_there == pieces


@pytest.mark.parametrize("compile", [*MODES, pytest.param("background", marks=pytest.mark.slow)])
def test_by_default_no_weight_moves_where_there_are_streams_or_kernels(compile, request):
    if not compile:
        request.getfixturevalue("streams")
    runs = []
    for flatten in (None, True):
        params = make_params([(4, 4)] * 3 + [()] * 2, torch.float32)
        addresses = [p.data_ptr() for p in params]
        opt = co.AdamW(params, compile=compile, flatten=flatten)
        opt.prepare()
        for step in range(2):
            set_grads(params, make_grads(params, step))
            opt.step()
        assert ([p.data_ptr() for p in params] == addresses) == (flatten is None)
        runs.append(snapshot(opt))
    assert_identical(*runs)


def test_on_a_cpu_eager_steps_move_only_equal_tensors():
    params = make_params([(4, 4), (7,), (4, 4)])
    addresses = [p.data_ptr() for p in params]
    co.AdamW(params, compile=False).prepare()
    assert [p.data_ptr() == at for p, at in zip(params, addresses, strict=True)] == [0, 1, 0]


def test_a_weight_gives_up_its_memory_only_once_the_copy_has_run(streams):
    params = make_params([(4, 4), (7,)], torch.float32)
    addresses = [p.data_ptr() for p in params]
    seen = []
    streams.current.record_event().synchronize = lambda: seen.append([p.data_ptr() for p in params])
    co.SGD(params, compile=False, flatten=True).prepare()
    assert seen == [addresses] and params[0].data_ptr() != addresses[0]
    # `record_stream` needs a storage that the allocator knows, and a slice is none.
    assert params[0].untyped_storage() is params[1].untyped_storage()


@pytest.mark.usefixtures("large_from_1024")
def test_a_hook_on_another_stream_waits_for_the_one_before(streams, monkeypatch):
    model, reference = make_model("cpu"), make_model("cpu")
    opt = co.AdamW(model.parameters(), compile=False)
    co.step_in_backward(opt)
    side = streams.named("side")
    run = Runner.run
    model[2].weight.register_hook(lambda _: setattr(streams, "current", side))
    monkeypatch.setattr(Runner, "run", lambda *args: (streams.log.append("run"), run(*args)))
    loss_of(model, 0).backward()
    assert streams.log[:2] == ["side waits for default", "run"] and set(streams.log[2:]) == {"run"}
    train(reference, torch.optim.AdamW(reference.parameters()), [0])
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
