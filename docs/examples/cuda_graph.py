"""Forward, backward, clipping and the step in one CUDA graph, under an ordinary scheduler.

On a CPU the same script runs without a graph.
"""

import torch
from torch.nn.functional import cross_entropy

import compiled_optim as co
from compiled_optim.tool.demo.model import Transformer
from compiled_optim.tool.demo.text import python_documentation, sample_windows, tokenize


def main(device, steps=41):
    generator = torch.manual_seed(0)
    tokens = tokenize(python_documentation())
    model = Transformer(width=32, layers=2).to(device)
    optimizer = co.AdamW(model.parameters(), max_grad_norm=1.0)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.02, total_steps=steps)

    def loss_fn(windows):
        return cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())

    train_step = co.capture_step(loss_fn, model, optimizer)
    losses = []
    for step in range(steps):
        losses.append(train_step(sample_windows(tokens, 8, generator)))
        scheduler.step()
        # Reading a value waits for the GPU, so do it rarely.
        if step % 10 == 0:
            print(f"step {step:2}  loss {losses[-1]:.2f}  gradient norm {optimizer.grad_norm:.2f}")
    return torch.stack(losses).tolist()


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
