"""Lion (Chen et al., arXiv:2302.06675)."""

from torch import Tensor

from .common import average, cautious, where_decay_acts
from .step import Step


def lion(x: Step) -> Tensor:
    lr, (beta1, beta2), decay = x.hyper("lr"), x.hyper("betas"), x.hyper("weight_decay")
    if x.option("decoupled_weight_decay"):
        decay = decay / x.hyper("init_lr")

    g, m = x.grad, x.state("exp_avg")
    x.store(exp_avg=average(m, g, beta2))
    u = cautious(x, average(m, g, beta1).sign(), g)
    return x.weight * (1 - where_decay_acts(x, lr * decay, u)) - lr * u
