"""RescaleAdam repairs a deep MLP whose initial weights are three times too large.

It learns one scale for each tensor that brings the norm of the loss's gradient to 1, which takes
a double backward. The task is to predict the next byte of Python's documentation from four.
"""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot

import compiled_optim as co
from compiled_optim.tool.demo.text import python_documentation, tokenize

WINDOWS = tokenize(python_documentation()).unfold(0, 5, 1)


def badly_initialised_mlp(depth=12, width=64):
    layers = []
    for inputs in [4 * 256] + [width] * (depth - 1):
        layers += [nn.Linear(inputs, width), nn.ReLU()]
        nn.init.normal_(layers[-2].weight, std=3 * (2 / inputs) ** 0.5)
    return nn.Sequential(*layers, nn.Linear(width, 256))


def batch_loss(model):
    batch = WINDOWS[torch.randint(len(WINDOWS), (64,))].long()
    return cross_entropy(model(one_hot(batch[:, :4], 256).flatten(1).float()), batch[:, 4])


def rescale(model, steps=60):
    params = co.get_ordered_params(model)
    optimizer = co.RescaleAdam(params, lr=0.02, min_scale=0.01)
    for _ in range(steps):
        grads = torch.autograd.grad(batch_loss(model), params, create_graph=True)
        norm = torch.stack([grad.square().sum() for grad in grads]).sum().sqrt()
        optimizer.zero_grad()
        norm.log().abs().backward()
        optimizer.step()


def train(model, steps=101):
    optimizer = co.AdamW(model.parameters(), lr=1e-3)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = batch_loss(model)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main():
    torch.manual_seed(0)
    without = train(badly_initialised_mlp())

    torch.manual_seed(0)
    model = badly_initialised_mlp()
    rescale(model)
    rescaled = train(model)

    print("step     as it was  rescaled")
    for step in (0, 10, 30, 100):
        print(f"{step:4}  {without[step]:12.2f}  {rescaled[step]:8.2f}")
    return without, rescaled


if __name__ == "__main__":
    main()
