"""Hugging Face's Trainer and Accelerate, on a small GPT-2 built from a config."""

from functools import partial

import pytest
import torch

import compiled_optim as co
from compiled_optim.tool.demo.text import python_documentation, tokenize
from tests.integrations.common import make_batch, make_mlp, one_worker, weights
from tests.integrations.switching import steps_taken
from tests.support import assert_identical, assert_ran_compiled
from tests.table import BY_NAME, over

pytestmark = [one_worker, pytest.mark.slow]
STEPS, PAUSE = 6, 3
# None is anybody's default. This eps keeps Adam from magnifying the noise in attention's key bias.
RATE, BETAS, EPS, DECAY = 0.004, (0.7, 0.8), 1e-4, 0.3


# Both libraries are imported late, so that collecting the tests stays quick.
@pytest.fixture(autouse=True)
def forget_accelerates_global_state():
    yield
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@torch.random.fork_rng()  # so that dropout is the same with `model_init`
def make_model(lora=False):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = dict(vocab_size=256, n_positions=16, n_embd=128 if lora else 16, n_layer=1, n_head=2)
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    if not lora:
        return model
    from peft import LoraConfig, get_peft_model

    adapters = dict(r=32, target_modules=["c_attn", "c_fc"], bias="lora_only", fan_in_fan_out=True)
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **adapters))


def make_trainer(directory, build=None, lora=False, late=False, max_grad_norm=0.5):
    from transformers import Trainer, TrainingArguments

    windows = tokenize(python_documentation())[: 64 * 16].long().view(64, 16)
    arguments = TrainingArguments(
        directory,
        max_steps=STEPS,
        save_steps=PAUSE,
        logging_steps=1,
        warmup_steps=1,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_grad_norm=max_grad_norm,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        learning_rate=RATE,
        adam_beta1=BETAS[0],
        adam_beta2=BETAS[1],
        adam_epsilon=EPS,
        weight_decay=DECAY,
    )
    model = None if late else make_model(lora)
    return Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": window, "labels": window} for window in windows],
        model_init=(lambda: make_model(lora)) if late else None,
        optimizers=(build and build(list(model.parameters())), None),
    )


def train(directory, build=None, resume=None, use=None, **options):
    trainer = make_trainer(directory, build, **options)
    if use is not None:
        co.use_in_trainer(trainer, compile=False, **use)
    trainer.train(resume_from_checkpoint=resume and str(resume / f"checkpoint-{PAUSE}"))
    return trainer


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(
    ("name", "compile"), [("adamw", True), ("lamb", False), ("lars-adamw", False)], ids=str
)
def test_trainer_resumes_and_saves_the_model(name, compile, tmp_path):
    build = partial(BY_NAME[name].build, compile=compile)
    full = train(tmp_path / "full", build)
    assert losses(full)[-1] < losses(full)[0]
    assert full.optimizer.optimizer.compiled == compile
    if compile:
        assert_ran_compiled(full.optimizer.optimizer)

    resumed = train(tmp_path / "resumed", build, resume=tmp_path / "full")
    assert_identical(weights(resumed.model), weights(full.model))

    full.model.save_pretrained(tmp_path / "saved")
    loaded = type(full.model).from_pretrained(tmp_path / "saved")
    assert_identical(weights(loaded), weights(full.model))
    assert loaded.lm_head.weight is loaded.transformer.wte.weight


def test_every_route_trains_as_trainers_own_adamw_and_shares_its_checkpoints(tmp_path):
    theirs = train(tmp_path / "theirs")
    with co.enable(compile=False):
        runs = [train(tmp_path / "ours"), train(tmp_path / "late", late=True)]
        runs.append(train(tmp_path / "resumed", resume=tmp_path / "theirs"))
    assert all(steps_taken(run.optimizer.optimizer) for run in runs)
    runs.append(train(tmp_path / "named", use={}, late=True))
    assert isinstance(runs[-1].optimizer.optimizer, co.AdamW)
    runs.append(train(tmp_path / "back", resume=tmp_path / "ours"))
    assert not steps_taken(runs[-1].optimizer.optimizer)
    for run in runs:
        torch.testing.assert_close(weights(run.model), weights(theirs.model))


def groups_by_name(trainer):
    groups = trainer.optimizer.param_groups
    return {name: group for group in groups for name in group["param_names"]}


def has_codes(trainer):
    return any(t.element_size() == 1 for s in trainer.optimizer.state.values() for t in s.values())


@pytest.mark.parametrize("bits", [None, 8])
def test_muon_trains_lora_with_trainers_numbers_and_resumes(bits, tmp_path):
    route = dict(use={"name": "muon", "state_bits": bits}, lora=True)
    full = train(tmp_path / "full", **route)
    assert losses(full)[-1] < losses(full)[0]
    assert has_codes(full) == (bits == 8)
    groups = groups_by_name(full)
    assert groups.keys() == {n for n, p in full.model.named_parameters() if p.requires_grad}
    for name, group in groups.items():
        assert group["initial_lr"] == RATE
        if name.endswith("bias"):
            assert (group["use_muon"], group["weight_decay"]) == (False, 0)
            assert (group["betas"], group["eps"]) == (BETAS, EPS)
        else:
            assert (group["use_muon"], group["weight_decay"]) == (True, DECAY)
            assert group["adjust_lr_fn"] == "match_rms_adamw"
    resumed = train(tmp_path / "resumed", resume=tmp_path / "full", **route)
    assert_identical(weights(resumed.model), weights(full.model))


def test_lora_with_8_bit_state_resumes_with_and_without_enable(tmp_path):
    with co.enable(state_bits=8, compile=False):
        full = train(tmp_path / "full", lora=True)
        resumed = train(tmp_path / "resumed", resume=tmp_path / "full", lora=True)
    assert has_codes(full) and has_codes(resumed)
    # The state is saved as float32, and a block may get another scale when it is coded again.
    torch.testing.assert_close(weights(resumed.model), weights(full.model), rtol=0, atol=RATE / 20)
    plain = train(tmp_path / "plain", resume=tmp_path / "full", lora=True)
    assert not has_codes(plain)
    assert losses(plain) == pytest.approx(losses(full), abs=5e-3)


def test_options_prevail_over_trainers_and_conflicts_are_refused(tmp_path):
    def numbers(name, **options):
        trainer = make_trainer(tmp_path)
        co.use_in_trainer(trainer, name, compile=False, **options)
        optimizer = trainer.create_optimizer()
        getattr(optimizer, "train", lambda: None)()
        sum(p.square().sum() for p in trainer.model.parameters()).backward()
        optimizer.step()
        groups = groups_by_name(trainer)
        own = [groups[f"transformer.{key}"] for key in ("h.0.mlp.c_fc.weight", "wte.weight")]
        return [(group["lr"], group["weight_decay"]) for group in own]

    assert numbers("muon", lr=0.02) == [(0.02, DECAY), (RATE, DECAY)]
    assert numbers("muon", adamw={"lr": 0.5}, weight_decay=0.1) == [(RATE, 0.1), (0.5, 0.1)]
    assert numbers(co.Muon, overrides={"*.wte": {"lr": 0.5}}) == [(RATE, DECAY), (0.5, DECAY)]
    for name in ("lion", "sgd", "sgdlars", "lamb", "prodigy", "adamw_schedule_free", "adafactor"):
        assert numbers(name) == [(RATE, DECAY)] * 2
    with pytest.raises(ValueError, match="has no decay"):
        numbers("rprop")
    with pytest.raises(ValueError, match="has an optimizer already"):
        co.use_in_trainer(make_trainer(tmp_path, torch.optim.SGD))


def test_clipping_in_the_step_replaces_the_trainers(tmp_path):
    build = partial(BY_NAME["adamw"].build, eps=1e-5)
    outside = train(tmp_path / "outside", build)
    inside = train(tmp_path / "inside", partial(build, max_grad_norm=0.5), max_grad_norm=0)
    assert inside.optimizer.optimizer.grad_norm > 0.5
    torch.testing.assert_close(weights(inside.model), weights(outside.model))


def accelerate(config, steps, save=None, load=None, build=None):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = make_mlp()
    opt = (build or config.build)(list(model.parameters()))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.8)
    model, opt, scheduler = accelerator.prepare(model, opt, scheduler)
    if load:
        accelerator.load_state(load)
    for step in steps:
        for x, y in (make_batch(2 * step), make_batch(2 * step + 1)):
            with accelerator.accumulate(model):
                loss = torch.nn.functional.mse_loss(model(x), y)
                accelerator.backward(loss)
                opt.step(loss.detach) if config.needs_loss else opt.step()
                scheduler.step()
                opt.zero_grad()
    if save:
        accelerator.save_state(save)
    return weights(model)


@over(
    ["adagrad", "sparse-lamb", "sgdlars", "agc-sgd", "lars-torch-sgd", "delta-adagrad"],
    grouped=False,
)
def test_accelerate_resumes(config, tmp_path):
    paused = accelerate(config, range(PAUSE), save=tmp_path)
    resumed = accelerate(config, range(PAUSE, STEPS), load=tmp_path)
    assert_identical(resumed, accelerate(config, range(STEPS)))
    assert not torch.equal(resumed["0.weight"], paused["0.weight"])


def test_enable_switches_what_accelerate_prepares(tmp_path, capsys):
    config = BY_NAME["adamw"]
    run = partial(accelerate, config, build=config.build_torch)
    with co.enable(compile=False):
        run(range(PAUSE), save=tmp_path)
    assert "AdamW is switched" in capsys.readouterr().err
    torch.testing.assert_close(run(range(PAUSE, STEPS), load=tmp_path), run(range(STEPS)))
