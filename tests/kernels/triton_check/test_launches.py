"""A CUDA step stays within a GPU's limits: launches, instructions, registers and uploads."""

import re
from unittest import mock

import pytest
import torch

from compiled_optim.engine.storage import memory, staging
from compiled_optim.tool.bench.shapes import SHAPE_SETS
from tests.kernels.triton_check import simulation
from tests.kernels.triton_check.cases import CASES, SAMPLE
from tests.kernels.triton_check.counting import UPLOAD, cost, count, untouched_params
from tests.kernels.triton_check.instructions import rounds_of
from tests.table import MAIN, over, worker_group

pytestmark = pytest.mark.slow


def case(name, *values):
    return pytest.param(CASES[name], *values, id=name, marks=worker_group(CASES[name].config))


@pytest.mark.parametrize(
    ("case", "limit"), [case("adamw", 3), case("lamb+clip", 8), case("adafactor", 20)]
)
def test_launches_on_gpt2(case, limit):
    launches = count(case, SHAPE_SETS["gpt2"]())
    assert launches.triton
    assert launches.total <= limit, launches.others


@pytest.mark.parametrize("case", [case("adamw"), case("lamb+clip"), case("sparse-lamb")])
def test_launches_grow_with_neither_the_tensors_nor_their_shapes(case):
    few, many = (count(case, [(40, 48 + n) for n in range(tensors)]) for tensors in (2, 500))
    assert few.triton
    assert (len(few.triton), few.others) == (len(many.triton), many.others)


@over(SAMPLE, exhaustive=MAIN)
def test_a_step_can_run_at_the_speed_of_memory(config):
    found = cost(CASES[config.name])
    assert 0.05 < found.issue_over_memory < 1
    assert not found.spilled_bytes
    assert found.bytes_in_vectors > 0.99 * found.bytes


@pytest.mark.parametrize("case", [case("adamw+bf16-stochastic")])
def test_narrow_weights_can_too(case):
    found = cost(case)
    assert found.issue_over_memory < 1 and found.bytes_in_vectors > 0.99 * found.bytes


@pytest.mark.parametrize(
    ("case", "limit", "launches"),
    # The noise for bf16 weights takes a fingerprint first, for each of the two kinds of state.
    [case("adamw+8-bits", 1, 5), case("adamw+8-bits+bf16", 1.25, 7)],
)
def test_8_bit_state_takes_one_pass_near_the_speed_of_memory(case, limit, launches):
    found = cost(case)
    assert found.issue_over_memory < limit and not found.spilled_bytes
    assert found.resident_warps >= 16
    assert found.bytes_in_vectors + found.bytes_in_half_vectors > 0.99 * found.bytes
    assert count(case, SHAPE_SETS["gpt2"]()).total <= launches


@over(["adafactor"])
def test_no_long_sum_is_left_to_one_block(config):
    shapes = [(2**21, 32), (32, 32), (2, 2**22), (2**27,)]
    with mock.patch.object(memory, "zeros", lambda n, dtype, device: torch.empty(n, dtype=dtype)):
        launches = count(CASES[config.name], shapes)
    assert set(launches.others) == {UPLOAD}
    for source, _, cuts in launches.triton:
        for cut in cuts:
            assert rounds_of(source.loops, cut.lengths).get("R0_BLOCK", 1) <= 32


@over(["adamw"])
def test_a_new_set_of_gradients_uploads_nothing_but_the_table(config):
    with simulation.dry() as launches:
        params = untouched_params([(2**20,)] * 8)
        opt = config.build(params, True)
        opt.step()
        first = launches.copy()
        with mock.patch.object(memory, "upload", side_effect=AssertionError):
            for param in params[1:]:
                param.grad = None
                launches.clear()
                opt.step()
                assert launches == first


@over(["adamw"])
def test_cohorts_share_one_upload_and_only_changes_are_sent(config):
    def uploads(*changed):
        old = [param.grad for param in params]  # held, so that the new ones lie elsewhere
        for index in changed:
            params[index].grad = torch.empty_like(old[index])
        with mock.patch.object(staging, "overwrite", wraps=staging.overwrite) as overwrite:
            opt.step()
        assert torch.equal(table.on_device, table.on_host)
        return overwrite.call_count

    with simulation.dry():
        params = untouched_params([(40, 48)] * 3)
        options = [{}, {"amsgrad": True}, {"maximize": True}]
        groups = [{"params": [p], **own} for p, own in zip(params, options, strict=True)]
        opt = config.build(groups, True)
        opt.step()
        (table,) = {cohort.passes._table for cohort in opt._engine.plan.cohorts}
        assert len(table.parts) == 3 and table.on_device is not table.on_host
        assert [uploads(0, 1, 2), uploads(), uploads(1), uploads(0, 2)] == [1, 0, 1, 2]


@pytest.mark.parametrize("case", [case("adamw+bf16-stochastic"), case("adamw+16-bits")])
def test_bfloat16_compiles_for_a_card_that_lacks_it(case):
    launches = count(case, [(90, 48)], architecture="75")
    assert any("tl.bfloat16" in launch.entry.meta["source"] for launch in launches.triton)


@over(["adafactor"])
def test_inductor_takes_our_axes_and_narrow_indices(config):
    """Each is a patch of Inductor, which a later torch could pass by."""
    launches = count(CASES[config.name], [(64, 48)]).triton
    texts = [launch.entry.meta["source"] for launch in launches]
    assert any("yindex" in text for text in texts)
    assert not any(re.search(r"arange\(.*int64", text) for text in texts)
