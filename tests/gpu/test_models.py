"""Real models in a graph, beside torch's plain loop. A CPU rehearses the language models."""

import pytest
import torch
from torch import nn

import compiled_optim as co
from perf.models import Bottleneck
from tests.gpu.common import (
    assert_script_passes,
    assert_trains_as_torch,
    by_capture_step,
    by_graphed,
    mlp,
    regression_loss,
)
from tests.integrations.common import one_worker

pytestmark = [
    pytest.mark.every_cuda_case,
    pytest.mark.slow,
    pytest.mark.filterwarnings("error:.*would need a new capture"),
]
both_routes = pytest.mark.parametrize("route", [by_graphed, by_capture_step])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def language_model(kind):
    transformers = pytest.importorskip("transformers")
    shared = dict(vocab_size=99, num_hidden_layers=2, num_attention_heads=2, use_cache=False)
    if kind == "gpt2":
        still = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=64, **still, **shared))
    config = transformers.LlamaConfig(hidden_size=64, intermediate_size=172, **shared)
    model = transformers.LlamaForCausalLM(config)
    if kind == "lora":
        peft = pytest.importorskip("peft")
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    return model


def language_loss(model, tokens):
    with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
        return model(tokens, labels=tokens).loss


@one_worker
@pytest.mark.parametrize("kind", ["llama", "gpt2", "lora"])
def test_a_hugging_face_model(kind, device, counts):
    model = language_model(kind).to(device)
    batches = [*torch.randint(99, (3, 4, 16)).to(device)]
    assert_trains_as_torch(by_graphed, model, language_loss, batches, 2e-2)
    assert counts == {"captures": 1, "replays": 5}


@pytest.mark.cuda
@pytest.mark.parametrize(
    "extras", [{"state_bits": 8}, {"state_bits": 16}, {"ema_decay": 0.9}], ids=str
)
def test_a_language_model_with_other_state(extras):
    model = language_model("llama").cuda()
    batches = [*torch.randint(99, (3, 4, 16)).cuda()]
    assert_trains_as_torch(by_capture_step, model, language_loss, batches, 2e-2, **extras)


@pytest.mark.cuda
@both_routes
def test_convolutions_in_channels_last(route):
    last = dict(device="cuda", memory_format=torch.channels_last)
    model = nn.Sequential(Bottleneck(8, 8, 2), Bottleneck(32, 8, 1)).to(**last)
    batches = [torch.randn(16, 8, 16, 16).to(**last) for _ in range(3)]
    assert_trains_as_torch(route, model, lambda m, x: (m(x) - 1).square().mean(), batches, 2e-2)


@pytest.mark.cuda
@both_routes
def test_a_model_under_torch_compile(route):
    batches = [*torch.randn(3, 32, 64, device="cuda")]
    assert_trains_as_torch(route, mlp().cuda(), regression_loss, batches, 1e-3, torch.compile)


@pytest.mark.cuda
@pytest.mark.filterwarnings("error:.*contiguous chunk")
def test_cudnn_keeps_an_lstms_weights_in_one_piece():
    def loss(model, x):
        return (model(x)[0] - 0.5).square().mean()

    model = nn.LSTM(16, 32, 2).cuda()
    batches = [*torch.randn(3, 9, 4, 16, device="cuda")]
    assert_trains_as_torch(by_graphed, model, loss, batches, 2e-2)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("wrapper", "rule", "route"),
    [
        ("ddp", "lamb", "by_graphed"),
        ("ddp", "lamb", "by_capture_step"),
        ("fsdp", "lamb", "by_loop"),
        ("fsdp", "lamb", "by_graphed"),
        ("fsdp", "muon", "by_capture_step"),
    ],
)
def test_one_rank_of_nccl(wrapper, rule, route, tmp_path):
    assert_script_passes(
        f"""
        import copy, os, torch, torch.distributed as dist, compiled_optim as co
        from torch.distributed.fsdp import fully_shard
        from tests.gpu import common

        store = dist.FileStore({str(tmp_path / "store")!r}, 1)
        dist.init_process_group("nccl", store=store, rank=0, world_size=1)
        torch.manual_seed(0)
        twin = copy.deepcopy(model := common.mlp().cuda())
        torch.cuda.synchronize()
        if {wrapper!r} == "ddp":
            with torch.cuda.stream(torch.cuda.Stream()):
                model = torch.nn.parallel.DistributedDataParallel(model)
        else:
            fully_shard(model[0]), fully_shard(model)
        torch.cuda.synchronize()
        wrapped, plain = (
            route(common.regression_loss, each, co.create({rule!r}, each, max_grad_norm=1.0))
            for route, each in ((common.{route}, model), (common.by_loop, twin))
        )
        for x in torch.randn(16, 32, 64, device="cuda"):
            torch.testing.assert_close(wrapped(x), plain(x), rtol=1e-3, atol=1e-3)
        assert {route == "by_loop"} or wrapped.replays
        os._exit(0)  # NCCL's shutdown waits for graphs that are still alive
        """,
        NCCL_SOCKET_IFNAME="lo",
        GLOO_SOCKET_IFNAME="lo",
    )


@pytest.mark.cuda
def test_trainer_resumes_in_bf16(tmp_path):
    transformers = pytest.importorskip("transformers")
    examples = [{"input_ids": x, "labels": x} for x in torch.randint(99, (32, 16))]

    def weights(folder, checkpoint=None):
        torch.manual_seed(0)
        options = dict(max_steps=8, save_steps=4, bf16=True, report_to=[], disable_tqdm=True)
        trainer = transformers.Trainer(
            language_model("llama"),
            transformers.TrainingArguments(str(folder), **options),
            train_dataset=examples,
            optimizer_cls_and_kwargs=(co.AdamW, {"lr": 1e-3}),
        )
        trainer.train(checkpoint)
        return trainer.model.state_dict()

    whole = weights(tmp_path / "whole")
    resumed = weights(tmp_path / "resumed", str(tmp_path / "whole" / "checkpoint-4"))
    torch.testing.assert_close(resumed, whole, rtol=1e-3, atol=1e-4)


@pytest.mark.cuda
@pytest.mark.parametrize("command", ["doctor", "train --device cuda --steps 4"])
def test_a_command_succeeds(command):
    assert_script_passes(
        f"""
        import runpy, sys
        sys.argv[1:] = {command.split()!r}
        runpy.run_module("compiled_optim", run_name="__main__")
        """
    )
