"""Real models with random weights: a GPT in two sizes, with random tokens, and ResNet-50."""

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


def _conv_and_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int):
        super().__init__()
        self.main = nn.Sequential(
            *_conv_and_norm(inputs, width, 1),
            relu := nn.ReLU(),
            *_conv_and_norm(width, width, 3, stride),
            relu,
            *_conv_and_norm(width, 4 * width, 1),
        )
        self.shortcut = None
        if inputs != 4 * width:
            self.shortcut = nn.Sequential(*_conv_and_norm(inputs, 4 * width, 1, stride))

    def forward(self, x: Tensor) -> Tensor:
        return (self.main(x) + (x if self.shortcut is None else self.shortcut(x))).relu()


def resnet50() -> nn.Module:
    layers, inputs = [*_conv_and_norm(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width, stride if block == 0 else 1))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))
