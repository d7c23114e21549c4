"""Without a compiler, steps run eagerly with a warning, unless compiling was demanded."""

import pytest

from tests.kernels.processes import python

SCRIPT = """
import os, sys, warnings
import pytest, torch
import compiled_optim as co
from compiled_optim.kernels.loader import kernel_count

assert not {"torch._dynamo", "torch._inductor", "rich"} & sys.modules.keys()
assert kernel_count() == 0

def build(cls, **options):
    p = torch.nn.Parameter(torch.ones(3))
    p.grad = torch.ones(3)
    return p, cls([p], lr=0.5, **options)

p, opt = build(co.AdamW, compile=True)
with pytest.raises(RuntimeError, match=r"C\\+\\+ compiler.*install g\\+\\+"):
    opt.step()
assert p.tolist() == [1, 1, 1] and not opt.state

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for cls, compile in ((co.SGD, None), (co.Adagrad, "background")):
        p, opt = build(cls, compile=compile)
        opt.step()
        assert p.tolist() == [0.5] * 3 and not opt.compiled
        assert "C++ compiler" in opt.explain()
        opt.step()
assert ["C++ compiler" in str(w.message) for w in caught] == [True], caught

os.environ["COMPILED_OPTIM_COMPILE"] = "1"
with pytest.raises(RuntimeError, match="cannot compile"):
    build(co.SGD)[1].step()
assert kernel_count() == 0
"""


@pytest.mark.slow
def test_a_machine_with_no_compiler_and_an_empty_store(tmp_path):
    python("-c", SCRIPT, store=tmp_path / "store", CXX=tmp_path / "g++")
