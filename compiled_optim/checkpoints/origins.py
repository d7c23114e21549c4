"""Tells which algorithm a checkpoint is from, so that another one does not continue it."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from .checking import Checked
from .formats import VERSION_KEY


class _Origin(NamedTuple):
    name: str
    # Keys of a group, and of a parameter's state, that give it away.
    options: str
    state: str
    # Our classes that can go on from it.
    continued_by: str = ""


# torch's classes of this family load each other's checkpoints wherever the keys suffice.
_ADAMS = "Adam RAdam NAdam Adamax SparseAdam"
# An earlier row wins, so the keys that many share come last.
_ORIGINS = (
    _Origin("bitsandbytes", "", "__bnb_optimizer_quant_state__ state1 state2 qmap1 absmax1"),
    _Origin("Prodigy", "d0 d_coef", "p0", "Prodigy"),
    _Origin("D-Adaptation", "numerator_weighted gsq_weighted", ""),
    _Origin("a schedule-free optimizer", "train_mode weight_sum", "z", "AdamWScheduleFree"),
    _Origin("Lamb", "clamp_value trust_clip", "trust_ratio adam_norm", "Lamb SparseLamb"),
    _Origin("RescaleAdam", "min_scale", "init_norm cons_exp_avg", "RescaleAdam"),
    _Origin("Adalite", "Lambda", "", "Adalite"),
    _Origin("the Adafactor of transformers or fairseq", "relative_step", "exp_avg_sq_row RMS"),
    _Origin("Adafactor", "beta2_decay", "row_var col_var", "Adafactor"),
    _Origin("SOAP", "shampoo_beta", "GG", "SOAP"),
    _Origin("GaLore", "update_proj_gap", "projector"),
    _Origin("AdEMAMix", "", "exp_avg_slow", "AdEMAMix"),
    _Origin("Adan", "no_prox", "exp_avg_diff neg_pre_grad pre_grad", "Adan"),
    _Origin("ADOPT", "clip_exp", "", "ADOPT"),
    _Origin("MARS", "mars_type", "last_grad", "MARS"),
    _Origin("Kron", "precond_lr", "update_counter", "Kron"),
    _Origin("AdaBelief", "", "exp_avg_var"),
    _Origin("AdamP", "wd_ratio", ""),
    _Origin("AdaBound", "final_lr", ""),
    _Origin("LARS", "trust_coefficient trust_coeff", ""),
    _Origin("EmoNavi's family", "shadow_weight", ""),
    _Origin("an optimizer of pytorch_optimizer", "weight_decouple", "", "Lion"),
    _Origin("NorMuon", "", "second_momentum_buffer variance_neuron", "NorMuon"),
    _Origin("Muon", "ns_steps", "", "Muon"),
    _Origin("NAdam", "momentum_decay", "mu_product", _ADAMS),
    _Origin("Adamax", "", "exp_inf", "Adamax"),
    _Origin("Adadelta", "rho", "acc_delta", "Adadelta"),
    _Origin("RMSprop", "centered", "square_avg", "RMSprop"),
    _Origin("Adagrad", "initial_accumulator_value", "sum", "Adagrad DeltaAdaGrad"),
    _Origin("ASGD", "lambd", "ax", "ASGD"),
    _Origin("Rprop", "etas", "", "Rprop"),
    _Origin("SGD", "dampening", "momentum_buffer", "SGD"),
    _Origin("Adam or AdamW", "amsgrad capturable", "exp_avg_sq", _ADAMS),
    _Origin("Lion", "", "exp_avg", "Lion"),
)
# Algorithms that have every option and all the state of one of our classes, and the further keys.
_EXTENSIONS = {
    "Muon": {"beta2", "second_momentum_buffer"},
    "SparseAdam": {"clip_exp", "decoupled"},
}
# Switches that change the update in other packages, and the setting at which they do not.
_NEUTRAL = {
    "maximize": False,
    "cautious": False,
    "rectify": False,
    "adanorm": False,
    "ams_bound": False,
    "use_gc": False,
    "adam_debias": False,
    "fixed_decay": False,
    "corrected_weight_decay": False,
    "correct_bias": True,
    "bias_correction": True,
    "weight_decouple": True,
}
# What schedulers and torch leave in the groups of any algorithm.
_INCIDENTAL = re.compile(r"(\w+_)?lr|(base|max)_momentum|param_names|foreach|fused")
# A checkpoint of the same class may lack these of its defaults.
_SHARED = {
    "seed",
    "precision",
    "state_bits",
    "ema_decay",
    "track_norms",
    "caution",
    "cautious_decay",
}


def refuse_foreign(
    cls: type, defaults: Mapping[str, Any], read: Checked, is_built_in: bool
) -> None:
    """Raise if the checkpoint, whose state is whole for this optimizer, is another algorithm's.

    If it also has every option, its other keys are a wrapper's or the user's. Else it is from
    another package or release, and the keys that the optimizer does not know tell which algorithm.
    """
    state, options = read.unknown_state, read.unknown_options
    lineage, own = {base.__name__ for base in cls.__mro__}, {"max_exp_avg_sq"}
    if all(defaults.keys() - _SHARED <= group.keys() for group in read.options):
        for name, keys in _EXTENSIONS.items():
            if name in lineage and keys <= {*state, *options}:
                raise _refusal(sorted(keys))
        return
    if not is_built_in:  # a user's rule may continue whatever it has the state for
        options = {}
    for origin in _ORIGINS:
        if not lineage.isdisjoint(origin.continued_by.split()):
            own.update(origin.options.split(), origin.state.split())
    marks = [key for key in sorted(state) if re.match(r"exp_avg(_sq)?_[a-z]+$", key)]
    for origin in _ORIGINS:
        marks += _marks(origin, options, state)
    if marks := [key for key in dict.fromkeys(marks) if key not in own]:
        raise _refusal(marks)
    # A wrapper adds keys to a checkpoint, but takes none of the class's options away.
    is_ours = all(VERSION_KEY in group for group in read.options)
    strange = [key for key in options if not _INCIDENTAL.fullmatch(str(key))]
    if state - own and strange and not is_ours:
        raise ValueError(f"it has state and options of another algorithm, such as {strange[0]!r}")
    for key, value in options.items():
        if key in _NEUTRAL and bool(value) != _NEUTRAL[key]:
            raise ValueError(f"it was trained with {key}={value!r}, which {cls.__name__} lacks")


@contextmanager
def explaining_refusal(cls: type, checkpoint: Mapping[str, Any]) -> Iterator[None]:
    """Whatever fails in this block becomes a ValueError that says what the checkpoint may be."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, ValueError | TypeError) else repr(error)
        raise ValueError(
            f"{cls.__name__} cannot load this checkpoint: {cause}.{_describe(cls, checkpoint)}"
        ) from error


def _describe(cls: type, checkpoint: Mapping[str, Any]) -> str:
    """A sentence on what the checkpoint seems to be, unless that is the class's own."""
    groups, state = checkpoint.get("param_groups"), checkpoint.get("state")
    if not (isinstance(groups, list | tuple) and isinstance(state, Mapping)):
        is_model = checkpoint and all(hasattr(value, "shape") for value in checkpoint.values())
        return " It seems to be a model's state dict." if is_model else ""
    options, kept = (
        {key for each in dicts if isinstance(each, Mapping) for key in each}
        for dicts in (groups, state.values())
    )
    for origin in _ORIGINS:
        if _marks(origin, options, kept):
            own = (
                origin.name.split(" or ")
                if origin.continued_by == _ADAMS
                else origin.continued_by.split()
            )
            if cls.__name__ not in own:
                return f" It seems to be from {origin.name}."
            break
    return f" Its state has the keys {sorted(map(str, kept))}." if kept else ""


def _refusal(keys: list[str]) -> ValueError:
    return ValueError(f"it has {', '.join(map(repr, keys))}, of another algorithm")


def _marks(origin: _Origin, options: Collection[Any], state: Collection[Any]) -> list[str]:
    marks = [key for key in origin.options.split() if key in options]
    return marks + [key for key in origin.state.split() if key in state]
