import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from compiled_optim.devices import KINDS
from compiled_optim.tool.demo.model import Transformer
from compiled_optim.tool.demo.recipes import our_muon, torch_muon_and_adamw


def test_torchs_pair_steps_the_blocks_matrices_by_muon_and_the_rest_by_adamw():
    model = Transformer()
    muon, adamw = (
        {param for group in optimizer.param_groups for param in group["params"]}
        for optimizer in torch_muon_and_adamw(model)
    )
    assert muon == {param for param in model.blocks.parameters() if param.dim() == 2}
    assert adamw == set(model.parameters()) - muon


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_both_muons_multiply_in_the_dtype_that_the_device_has(eager, monkeypatch, dtype):
    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if "mm" in operator.__name__:
                dtypes.add(result.dtype)
            return result

    monkeypatch.setattr(KINDS["cpu"], "has_bf16", lambda device: dtype == torch.bfloat16)
    weights = []
    for make_optimizers in (our_muon, torch_muon_and_adamw):
        torch.manual_seed(0)
        model = Transformer(width=16, layers=2)
        model(torch.arange(40)[None]).square().mean().backward()
        dtypes = set()
        for optimizer in make_optimizers(model):
            with Products():
                optimizer.step()
        assert dtypes == {dtype}
        weights.append([param for param in model.blocks.parameters() if param.dim() == 2])
    torch.testing.assert_close(*weights, rtol=0, atol=1e-6 if dtype == torch.float32 else 2e-4)
