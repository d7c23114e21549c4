"""Hugging Face's Trainer and Accelerate, on a small GPT-2 built from a config."""

from functools import partial

import pytest
import torch

import compiled_optim as co
from compiled_optim.demo.text import python_documentation, tokenize
from tests.frameworks.common import each, make_batch, make_mlp, one_worker, weights
from tests.support import assert_identical, assert_ran_compiled
from tests.table import BY_NAME

pytestmark = one_worker
STEPS, PAUSE = 6, 3


# Both libraries are imported late, so that collecting the tests stays quick.
@pytest.fixture(autouse=True)
def forget_accelerates_global_state():
    yield
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def train(directory, build=None, resume=None, optimizer_class=None, max_grad_norm=0.5):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    torch.manual_seed(0)
    sizes = dict(vocab_size=256, n_positions=16, n_embd=16, n_layer=1, n_head=2)
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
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
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": window, "labels": window} for window in windows],
        optimizers=(build and build(list(model.parameters())), None),
        optimizer_cls_and_kwargs=optimizer_class,
    )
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


def test_trainer_switches_between_torchs_adamw_and_ours(tmp_path):
    # A larger eps keeps Adam from magnifying the rounding noise in attention's key bias.
    options = dict(lr=0.01, eps=1e-5)
    classes = {
        "torch": (torch.optim.AdamW, options),
        "ours": (co.AdamW, options | dict(compile=False)),
    }
    full = {name: train(tmp_path / name, optimizer_class=cls) for name, cls in classes.items()}
    assert isinstance(full["ours"].optimizer.optimizer, co.AdamW)
    runs = [full["ours"]] + [
        train(tmp_path / "resumed", resume=tmp_path / source, optimizer_class=classes[target])
        for source, target in [("torch", "ours"), ("ours", "torch")]
    ]
    for run in runs:
        torch.testing.assert_close(weights(run.model), weights(full["torch"].model))


def test_clipping_in_the_step_replaces_the_trainers(tmp_path):
    build = partial(BY_NAME["adamw"].build, eps=1e-5)
    outside = train(tmp_path / "outside", build)
    inside = train(tmp_path / "inside", partial(build, max_grad_norm=0.5), max_grad_norm=0)
    assert inside.optimizer.optimizer.grad_norm > 0.5
    torch.testing.assert_close(weights(inside.model), weights(outside.model))


def accelerate(config, steps, save=None, load=None):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = make_mlp()
    opt = config.build(list(model.parameters()))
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


@each(["adagrad", "sparse-lamb", "sgdlars", "agc-sgd", "lars-torch-sgd", "delta-adagrad"])
def test_accelerate_resumes(config, tmp_path):
    paused = accelerate(config, range(PAUSE), save=tmp_path)
    resumed = accelerate(config, range(PAUSE, STEPS), load=tmp_path)
    assert_identical(resumed, accelerate(config, range(STEPS)))
    assert not torch.equal(resumed["0.weight"], paused["0.weight"])
