"""Real models for whole iterations: a GPT in two sizes, with random weights and tokens."""

import torch
from torch import Tensor, nn
from torch.nn import functional

# vocabulary, positions, width, layers, heads; then the batch's sequences and their length.
SIZES = {
    "small": ((256, 64, 64, 8, 4), (4, 32)),
    "gpt2": ((50257, 1024, 768, 12, 12), (1, 64)),
}


class GPT(nn.Module):
    def __init__(self, vocabulary: int, positions: int, width: int, layers: int, heads: int):
        super().__init__()
        self.tokens = nn.Parameter(torch.randn(vocabulary, width).mul_(0.02))
        self.positions = nn.Parameter(torch.randn(positions, width).mul_(0.02))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, batch: Tensor) -> Tensor:
        """The loss of predicting each next token."""
        inputs, targets = batch[:, :-1], batch[:, 1:]
        length = inputs.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=batch.device)
        x = functional.embedding(inputs, self.tokens) + self.positions[:length]
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        logits = functional.linear(self.norm(x), self.tokens)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def model_and_batch(size: str, device: torch.device) -> tuple[GPT, Tensor]:
    config, (sequences, length) = SIZES[size]
    torch.manual_seed(0)
    with device:
        return GPT(*config), torch.randint(config[0], (sequences, length + 1))
