"""graphed around other packages' code, beside the same loops without it."""

import copy
import importlib.util
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import compiled_optim as co
from tests.graphs.test_graphed import Loop, assert_as_plain, rehearsed
from tests.support import snapshot

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*without a graph's speed")]


def from_timm(path):
    """One file of timm, since importing the package needs torchvision."""
    if (package := importlib.util.find_spec("timm")) is None:
        pytest.skip("needs timm")
    spec = importlib.util.spec_from_file_location("of_timm", Path(package.origin).parent / path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_timms_mixup_draws_anew_in_every_call():
    mixup = from_timm("data/mixup.py").Mixup(mixup_alpha=0.8, num_classes=3)

    def scenario(wrap):
        loop = Loop(torch.device("cpu"))
        np.random.seed(0)
        return loop.run(wrap(lambda x, y: loop.update(*mixup(x, y.argmax(1)))), 9)

    with pytest.warns(RuntimeWarning, match="draws from `np.random`"):
        assert_as_plain(scenario)


def test_timms_average_replays_and_follows_its_decay(device, counts):
    def scenario(wrap):
        loop = Loop(device, layer=lambda: nn.BatchNorm1d(8))
        average = from_timm("utils/model_ema.py").ModelEmaV3(loop.model, decay=0.9)
        update = wrap(lambda x, y: (loop.update(x, y), average.update(loop.model)))
        result = loop.run(update, 12, lambda number: number == 6 and setattr(average, "decay", 0.5))
        return result, average.state_dict()

    assert_as_plain(scenario)
    assert counts == {"captures": 2, "replays": 4}


def test_a_causal_model_replays_with_its_cache_on_a_batch_encoding(device, counts):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, n_positions=8)
    start = transformers.GPT2LMHeadModel(config).to(device)

    def scenario(wrap):
        model, results = copy.deepcopy(start), []
        optimizer = co.AdamW(model.parameters(), compile=False)

        @wrap
        def update(batch):
            optimizer.zero_grad()
            output = model(**batch, labels=batch["input_ids"])
            output.loss.backward()
            optimizer.step()
            return output

        for number in range(7):
            torch.manual_seed(number)
            ids = torch.randint(20, (2, 6), device=device)
            batch = transformers.BatchEncoding({"input_ids": ids, "attention_mask": ids > 2})
            batch._encodings = [object()]  # as a fast tokenizer leaves
            output = update(batch)
            results.append((output.loss.detach(), output.past_key_values.layers[0].keys.detach()))
        return results, snapshot(optimizer)

    assert_as_plain(scenario, exact=False)
    assert counts == {"captures": 1, "replays": 3}


def test_lightnings_manual_optimization_counts_its_steps(counts):
    lightning = pytest.importorskip("lightning")

    def scenario(wrap):
        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer, self.automatic_optimization = nn.Linear(6, 6), False

            def configure_optimizers(self):
                return co.Adam(self.parameters(), compile=False)

            @wrap
            def training_step(self, batch):
                optimizer = self.optimizers()
                optimizer.zero_grad()
                self.manual_backward(functional.mse_loss(self.layer(batch), batch))
                optimizer.step()

        torch.manual_seed(0)
        quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        trainer = lightning.Trainer(accelerator="cpu", max_steps=10, **dict.fromkeys(quiet, False))
        trainer.fit(module := Module(), torch.utils.data.DataLoader(torch.randn(200, 6), 4))
        return trainer.global_step, module.state_dict()

    assert_as_plain(scenario)
    assert counts["replays"] >= 5


def test_a_debuggers_trace_function_is_put_back():
    def tracer(*_):
        return None

    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        rehearsed(torch.neg)(torch.ones(2))
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)


def test_a_switched_optimizer_follows_its_scheduler(device, counts):
    def scenario(wrap):
        with co.enable(compile=False):
            loop = Loop(device, torch.optim.AdamW)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(loop.opt, 0.8)
            update = wrap(loop.update)
            return loop.run(lambda x, y: (update(x, y), scheduler.step()), 8)

    assert_as_plain(scenario, exact=False)
    assert counts == {"captures": 1, "replays": 4}
