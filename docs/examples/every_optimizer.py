"""Every optimizer trains a small transformer on Python's documentation.

Each rule compiles on first use; set COMPILED_OPTIM_COMPILE=0 for a quicker look.
"""

import torch
from torch.nn.functional import cross_entropy

import compiled_optim as co
from compiled_optim.tool.demo.model import Transformer
from compiled_optim.tool.demo.text import python_documentation, sample_windows, tokenize

TOKENS = tokenize(python_documentation())


def sparse_lamb(model):
    rest = [param for param in model.parameters() if param is not model.embed.weight]
    return co.SparseLamb([{"params": model.embed.weight, "sparse": True}, {"params": rest}], 0.05)


def sparse_adam(model):
    model.embed.sparse = True
    return co.SparseAdam(model.parameters(), lr=0.01)


def schedule_free(model):
    optimizer = co.AdamWScheduleFree(model.parameters(), lr=0.02, warmup_steps=3)
    optimizer.train()
    return optimizer


OPTIMIZERS = {
    "SGD": lambda model: co.SGD(model.parameters(), lr=0.1, momentum=0.9),
    "Adam": lambda model: co.Adam(model.parameters(), lr=0.01),
    "AdamW": lambda model: co.AdamW(model.parameters(), lr=0.01),
    "Adagrad": lambda model: co.Adagrad(model.parameters(), lr=0.05),
    "RMSprop": lambda model: co.RMSprop(model.parameters(), lr=0.003),
    "RAdam": lambda model: co.RAdam(model.parameters(), lr=0.1),
    "NAdam": lambda model: co.NAdam(model.parameters(), lr=0.01),
    "Adamax": lambda model: co.Adamax(model.parameters(), lr=0.02),
    "Adadelta": lambda model: co.Adadelta(model.parameters(), lr=2.0),
    "ASGD": lambda model: co.ASGD(model.parameters(), lr=0.5),
    "Rprop": lambda model: co.Rprop(model.parameters(), lr=0.01),
    "Adafactor": lambda model: co.Adafactor(model.parameters(), lr=0.1),
    "SparseAdam": sparse_adam,
    "Muon": lambda model: co.create("muon", model, lr=0.02, adamw={"lr": 0.01}),
    "NorMuon": lambda model: co.create("normuon", model, lr=0.02, adamw={"lr": 0.01}),
    "SOAP": lambda model: co.SOAP(model.parameters(), lr=0.01),
    "Kron": lambda model: co.Kron(model.parameters(), lr=0.02),
    "AdEMAMix": lambda model: co.AdEMAMix(model.parameters(), lr=0.01),
    "ADOPT": lambda model: co.ADOPT(model.parameters(), lr=0.01),
    "MARS": lambda model: co.MARS(model.parameters(), lr=0.01),
    "Adan": lambda model: co.Adan(model.parameters(), lr=0.02),
    "AdamWScheduleFree": schedule_free,
    "Prodigy": lambda model: co.Prodigy(model.parameters(), d0=1e-3),
    "Lion": lambda model: co.Lion(model.parameters(), lr=0.005),
    "Lamb": lambda model: co.Lamb(model.parameters(), lr=0.05),
    "SparseLamb": sparse_lamb,
    "SGDLARS": lambda model: co.SGDLARS(model.parameters(), lr=0.1, momentum=0.9),
    "LARS": lambda model: co.LARS(co.AdamW(model.parameters(), lr=0.01)),
    "AGC": lambda model: co.AGC(model.parameters(), co.SGD(model.parameters(), lr=1.0), 0.1),
    "DeltaAdaGrad": lambda model: co.DeltaAdaGrad(model.parameters(), lr=0.5),
    # It changes only the scale of each tensor, so it gets less far than the others.
    "RescaleAdam": lambda model: co.RescaleAdam(model.parameters(), lr=0.2, min_scale=0.01),
    "OverlapSGD": lambda model: co.OverlapSGD(model, lr=0.5),
    "Adalite": lambda model: co.Adalite(model, lr=1e-3),
}


def loss_on(model, windows):
    return cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def train(name, steps=30):
    """Return the loss on a fixed batch, before and after training on others."""
    generator = torch.manual_seed(0)
    model = Transformer(width=32, layers=2)
    optimizer = OPTIMIZERS[name](model)
    fixed = sample_windows(TOKENS, 16, generator)
    before = loss_on(model, fixed).item()

    # Every optimizer takes a closure. DeltaAdaGrad reads the loss that it returns, and
    # OverlapSGD and Adalite update during its backward pass.
    def closure():
        optimizer.zero_grad()
        loss = loss_on(model, sample_windows(TOKENS, 4, generator))
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    if isinstance(optimizer, co.AdamWScheduleFree):
        optimizer.eval()
    return before, loss_on(model, fixed).item()


if __name__ == "__main__":
    for name in OPTIMIZERS:
        before, after = train(name)
        print(f"{name:17} loss {before:.2f} -> {after:.2f}")
