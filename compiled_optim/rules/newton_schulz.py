"""The iteration that brings the singular values of a batch of matrices near 1, in plain torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

Coefficients = tuple[float, float, float]

NS_COEFFICIENTS, NS_STEPS, NS_EPS = (3.4445, -4.7750, 2.0315), 5, 1e-7
# By name: a row for each iteration, and the factor on the norm that the rows are made for.
TABLES: dict[str, tuple[tuple[Coefficients, ...], float]] = {
    # Amsel et al., arXiv:2505.16932, with the safety margin of microsoft/dion and nanochat.
    "polar_express": (
        (
            (8.156554524902461, -22.48329292557795, 15.878769915207462),
            (4.042929935166739, -2.808917465908714, 0.5000178451051316),
            (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
            (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
            (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
        ),
        1.02,
    ),
}
# The Gram form multiplies less from a ratio of sides of 1.5, but in three more products.
_GRAM_RATIO, _GRAM_SIDE = 1.5, 32


@dataclass(frozen=True)
class NewtonSchulz:
    """X ← a·X + (b·A + c·A²)·X with A = X·Xᵀ for each row (a, b, c), from X / (factor·‖X‖)."""

    rows: tuple[Coefficients, ...]
    norm_factor: float
    eps: float
    dtype: torch.dtype

    @classmethod
    def of(
        cls, coefficients: Any, steps: int, factor: float | None, eps: float, dtype: torch.dtype
    ) -> "NewtonSchulz":
        """From one row, a table or a table's name. Past a table's end its last row repeats."""
        table, usual = TABLES[coefficients] if isinstance(coefficients, str) else (coefficients, 1)
        table = table if hasattr(table[0], "__len__") else [table]
        chosen = (table[min(step, len(table) - 1)] for step in range(steps))
        rows = tuple((float(a), float(b), float(c)) for a, b, c in chosen)
        return cls(rows, factor or usual, eps, dtype)

    @property
    def input_dtype(self) -> torch.dtype:
        """float16 has the range for a matrix only once that has been divided by its norm."""
        return torch.float32 if self.dtype == torch.float16 else self.dtype

    def __call__(self, matrices: Tensor) -> Tensor:
        """`matrices` may be overwritten."""
        x = matrices.contiguous()
        norm = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)
        x /= (norm if self.norm_factor == 1 else norm * self.norm_factor).clamp_(min=self.eps)
        short, long = sorted(x.shape[1:])
        pays = long > _GRAM_RATIO * short and short >= _GRAM_SIDE
        iterate = on_gram_matrix if pays and self.dtype != torch.bfloat16 else on_matrix
        return iterate(x.to(self.dtype), self.rows)


def on_matrix(x: Tensor, rows: Sequence[Coefficients]) -> Tensor:
    """The iteration as it is written. It overwrites `x`."""
    spare, side = torch.empty_like(x), min(x.shape[1:])
    polynomial = x.new_empty(len(x), side, side)
    for a, b, c in rows:
        # A lies in the memory of the next X, so only two temporaries are needed.
        gram = _gram(x, out=spare.view(-1)[: polynomial.numel()].view_as(polynomial))
        torch.baddbmm(gram, gram, gram, beta=b, alpha=c, out=polynomial)
        if x.itemsize > 2:  # this saves a copy of X, but in 16 bits it would lose digits
            polynomial.diagonal(dim1=1, dim2=2).add_(a)
            torch.bmm(*_on_short_side(polynomial, x), out=spare)
        else:
            torch.baddbmm(x, *_on_short_side(polynomial, x), beta=a, out=spare)
        x, spare = spare, x
    return x


def on_gram_matrix(x: Tensor, rows: Sequence[Coefficients]) -> Tensor:
    """The same polynomial as Q·X, with Q found from the small R = X·Xᵀ alone. It overwrites `x`.

    From Zhang, Amsel, Chen and Dao, github.com/Dao-AILab/gram-newton-schulz. Rounding gives R
    negative eigenvalues, which grow. So R is taken anew after two iterations and then after every
    three, and each sum is fused with its product. bfloat16 is too coarse even then.
    """
    spare = torch.empty_like(x)
    for start, stop in pairwise(sorted({0, *range(2, len(rows), 3), len(rows)})):
        r, q = _gram(x), None
        for step, (a, b, c) in enumerate(rows[start:stop], start + 1):
            z = torch.baddbmm(r, r, r, beta=b, alpha=c)
            if step < stop:
                w = torch.baddbmm(r, r, z, beta=a)
                torch.baddbmm(w, z, w, beta=a, out=r)
            if q is None:
                q = z
                q.diagonal(dim1=1, dim2=2).add_(a)
            else:
                q = torch.baddbmm(q, z, q, beta=a)
        assert q is not None
        torch.bmm(*_on_short_side(q.mT if _is_tall(x) else q, x), out=spare)
        x, spare = spare, x
    return x


def _is_tall(x: Tensor) -> bool:
    return x.shape[1] > x.shape[2]


def _gram(x: Tensor, out: Tensor | None = None) -> Tensor:
    if _is_tall(x):
        return torch.bmm(x.mT, x, out=out)
    return torch.bmm(x, x.mT, out=out)


def _on_short_side(square: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    return (x, square) if _is_tall(x) else (square, x)
