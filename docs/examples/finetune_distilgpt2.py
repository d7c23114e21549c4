"""Fine-tunes distilgpt2 on Python's documentation with torch's AdamW, and with one line changed.

It needs `transformers`, and downloads 350 MB from the Hugging Face hub on its first run.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import compiled_optim as co
from compiled_optim.tool.demo.text import python_documentation

NAME = "distilbert/distilgpt2"


def finetune(batches, convert):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.5, len(batches))
    if convert:
        optimizer = co.convert(optimizer)  # the one line
    losses = []
    for batch in batches:
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main(batches=3, epochs=3, length=32):
    text = " ".join(python_documentation().split())[: 10 * batches * length]
    tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids
    data = tokens.split(length, dim=1)[:batches] * epochs
    theirs, ours = finetune(data, convert=False), finetune(data, convert=True)

    print("step  torch.optim  compiled_optim")
    for step, (their_loss, our_loss) in enumerate(zip(theirs, ours, strict=True)):
        print(f"{step:4}  {their_loss:11.4f}  {our_loss:14.4f}")
    return theirs, ours


if __name__ == "__main__":
    main()
