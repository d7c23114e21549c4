"""`enable` under DeepSpeed ZeRO, which asks for torch's class and then replaces its parameters."""

import importlib.util
import subprocess
import sys

import pytest

pytestmark = [
    pytest.mark.deepspeed,
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed"),
]

# In a process of its own, since importing DeepSpeed changes torch.
SCRIPT = """\
import os, sys
folder = sys.argv[1]
os.environ.update(GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu", TRITON_CACHE_DIR=folder)
os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")

import deepspeed, torch
import compiled_optim as co
from compiled_optim.integrations.switch.switched import switches

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # plain gloo, so nothing is built
store = f"file://{folder}/store"
torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)

def train(stage, is_grouped):
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 8)
    groups = [{"params": [model.weight]}, {"params": [model.bias], "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups if is_grouped else model.parameters(), lr=1e-2)
    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config = {"train_batch_size": 4, "gradient_clipping": 0.1, "zero_optimization": zero}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    losses = []
    for _ in range(8):
        losses.append(loss := engine(torch.randn(4, 8)).square().mean())
        engine.backward(loss)
        engine.step()
    return optimizer, losses

for case in [(1, False), (2, False), (2, True), (3, True)]:
    _, expected = train(*case)
    with co.enable():
        optimizer, found = train(*case)
    torch.testing.assert_close(found, expected)
    assert switches[id(optimizer)].own_steps >= 8, case
"""


def test_zero_trains_as_without_the_switch(tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
