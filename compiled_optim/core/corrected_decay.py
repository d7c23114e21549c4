"""What timm's `corrected_weight_decay` needs of a constructor."""

from .keywords import Number
from .validation import NON_NEGATIVE, POSITIVE


def peak_lr(lr: Number, corrected_weight_decay: bool) -> float:
    """The groups' `max_lr_snapshot`: a float, since a scheduler may write a tensor in place."""
    (POSITIVE if corrected_weight_decay else NON_NEGATIVE).check("lr", lr, read=True)
    return float(lr)
