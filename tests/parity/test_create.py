"""create() builds each optimizer by name, with the usual groups."""

import pytest
import torch
from torch import nn

import compiled_optim as co
from compiled_optim.demo.model import Transformer
from tests.table import MAIN


def names_by_group(opt):
    return [set(group["param_names"]) for group in opt.param_groups]


def vectors_of(model):
    return {name for name, p in model.named_parameters() if p.dim() < 2}


@pytest.mark.parametrize("name", sorted({config.optimizer for config in MAIN}))
def test_every_class_holds_each_trainable_parameter_once(name):
    model = Transformer(8, 1)
    model.position.requires_grad_(False)
    opt = co.create(name.upper(), model, lr=0.01, compile=False)
    assert type(opt) is getattr(co, name)
    held = [key for group in opt.param_groups for key in group["param_names"]]
    assert sorted(held) == sorted(key for key, p in model.named_parameters() if p.requires_grad)
    assert all(group["lr"] == 0.01 for group in opt.param_groups)


@pytest.mark.parametrize(
    "name, key", [("adamw", "weight_decay"), ("sgd_lars", "weight_decay"), ("overlap-sgd", "decay")]
)
def test_only_matrices_decay(name, key):
    model = Transformer(8, 1)
    opt = co.create(name, model, lr=0.5, compile=False, **{key: 0.2})
    assert names_by_group(opt)[1] == vectors_of(model)
    assert [group[key] for group in opt.param_groups] == [0.2, 0]


def test_it_steps_like_groups_made_by_hand():
    ours, theirs = nn.Linear(3, 2), nn.Linear(3, 2)
    theirs.load_state_dict(ours.state_dict())
    options = dict(lr=0.1, betas=[0.5, 0.9], weight_decay=0.3)
    groups = [{"params": theirs.weight}, {"params": theirs.bias, "weight_decay": 0}]
    opts = co.create("adamw", ours, compile=False, **options), torch.optim.AdamW(groups, **options)
    for model, opt in zip((ours, theirs), opts, strict=True):
        model(torch.ones(3)).sum().backward()
        opt.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_sparse_lamb_gets_the_embeddings_in_a_sparse_group():
    opt = co.create("sparselamb", Transformer(8, 1), compile=False)
    assert [g["param_names"] for g in opt.param_groups if g["sparse"]] == [["embed.weight"]]


def test_mistakes_are_named():
    model = nn.Linear(3, 2)
    with pytest.raises(ValueError, match=r"'adamz'.*adamw.*lion.*sgd"):
        co.create("adamz", model)
    with pytest.raises(TypeError, match=r"Rprop has no option 'weight_decay'.*etas"):
        co.create("rprop", model, weight_decay=0.1)
    with pytest.raises(TypeError, match="Module, not generator"):
        co.create("adamw", model.parameters())
    with pytest.raises(ValueError, match="requires a gradient"):
        co.create("adamw", model.requires_grad_(False))


def test_muon_leaves_embeddings_the_head_and_vectors_to_adamw():
    model = Transformer(8, 1)
    opt = co.create("muon", model, lr=0.02, adamw={"lr": 1e-3}, compile=False)
    hidden, outer, vectors = names_by_group(opt)
    assert len(hidden) == 4 and all(name.startswith("blocks.") for name in hidden)
    assert outer == {"embed.weight", "position", "head.1.weight"}
    assert vectors == vectors_of(model)
    options = [(g["use_muon"], g["lr"], g["weight_decay"]) for g in opt.param_groups]
    assert options == [(True, 0.02, 0.1), (False, 1e-3, 0.1), (False, 1e-3, 0)]


def test_a_model_may_name_its_head_and_tie_it():
    model = nn.ModuleDict(
        dict(head=nn.Linear(4, 9), table=nn.Embedding(9, 4), last=nn.Linear(4, 4))
    )
    model.get_output_embeddings = lambda: model.head
    hidden, outer, _ = names_by_group(co.create("muon", model, compile=False))
    assert (hidden, outer) == ({"last.weight"}, {"head.weight", "table.weight"})
    model.table.weight = model.head.weight
    assert names_by_group(co.create("muon", model, compile=False))[1] == {"head.weight"}
