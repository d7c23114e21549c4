"""create() builds each optimizer by name, with the usual groups."""

import copy

import pytest
import torch
from torch import nn

import compiled_optim as co
from compiled_optim.tool.demo.model import Transformer
from tests.checkpoints.files import through_file
from tests.support import assert_identical, assert_near, make_grads, set_grads, snapshot
from tests.table import MAIN


def names_by_group(opt):
    return [set(group["param_names"]) for group in opt.param_groups]


def vectors_of(model):
    return {name for name, p in model.named_parameters() if p.dim() < 2}


@pytest.mark.parametrize("name", sorted({config.optimizer for config in MAIN}))
def test_every_class_holds_each_trainable_parameter_once(name):
    model = Transformer(8, 1)
    model.position.requires_grad_(False)
    opt = co.create(name.upper(), model, lr=1e-4, compile=False)
    assert type(opt) is getattr(co, name)
    held = [key for group in opt.param_groups for key in group["param_names"]]
    assert sorted(held) == sorted(key for key, p in model.named_parameters() if p.requires_grad)
    assert all(group["lr"] == 1e-4 for group in opt.param_groups)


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


def on_muon(model, **options):
    groups = co.create("muon", model, compile=False, **options).param_groups
    return {name for group in groups if group["use_muon"] for name in group["param_names"]}


def linears(**sides):
    return nn.ModuleDict({name: nn.Linear(*pair, bias=False) for name, pair in sides.items()})


@pytest.mark.parametrize(
    "sides",
    [
        dict(lm_head=(8, 50), hidden=(8, 8), gate=(12, 1)),
        dict(hidden=(8, 8), words=(8, 50), gate=(12, 1)),
        dict(hidden=(5, 8), policy=(8, 3), value=(8, 1)),
        dict(hidden=(5, 8), mean=(8, 3), deviation=(8, 3)),
    ],
)
def test_every_head_is_found_whatever_comes_after_it(sides):
    assert on_muon(linears(**sides)) == {"hidden.weight"}


def test_a_sequence_has_one_head():
    assert on_muon(nn.Sequential(nn.Conv1d(8, 9, 1), nn.Linear(4, 8), nn.Linear(2, 3))) == {
        "0.weight",
        "1.weight",
    }


def test_the_user_names_the_head_and_overrules_any_tensor():
    model = linears(a=(4, 4), b=(4, 4), c=(4, 4))
    assert on_muon(model) == {"a.weight", "b.weight"}
    for head in ("a", "a.weight", model.a, [model.a.weight]):
        assert on_muon(model, head=head) == {"b.weight", "c.weight"}
    assert len(on_muon(model, head=())) == 3
    assert on_muon(model, overrides={"*": "muon", model.b: "adamw"}) == {"a.weight", "c.weight"}
    opt = co.create("muon", model, overrides={"a": {"num_heads": 2}}, compile=False)
    assert [(g["param_names"], g.get("num_heads")) for g in opt.param_groups] == [
        (["b.weight"], None),
        (["c.weight"], None),
        (["a.weight"], 2),
    ]
    assert [opt.rule_name(group) for group in opt.param_groups] == ["Muon", "AdamW", "Muon"]
    with pytest.raises(ValueError, match="no parameter that matches 'lm_head'"):
        on_muon(model, head="lm_head")
    with pytest.raises(ValueError, match="not 'lion'"):
        on_muon(model, overrides={"a": "lion"})
    with pytest.raises(TypeError, match="no option 'num_head'"):
        on_muon(model, overrides={"a": {"num_head": 2}})
    with pytest.warns(UserWarning, match="AdamW steps them all"):
        assert not on_muon(nn.Linear(4, 4))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (dict(lr=0.02), 3e-4),
        (dict(lr=torch.tensor(0.02)), 3e-4),
        (dict(lr=1e-5), 1e-5),
        (dict(lr=2e-3, adjust_lr_fn="match_rms_adamw"), 2e-3),
    ],
)
def test_the_adamw_groups_get_a_rate_that_suits_adamw(options, expected):
    _, *others = co.create("muon", Transformer(8, 1), compile=False, **options).param_groups
    assert [float(group["lr"]) for group in others] == pytest.approx([expected] * 2)
    assert all(type(group["lr"]) is type(options["lr"]) for group in others)


def test_a_conv1d_steps_as_the_equal_conv2d():
    changes, gradient = [], torch.randn(16, 8, 3, generator=torch.Generator().manual_seed(0))
    for conv in (nn.Conv1d(8, 16, 3), nn.Conv2d(8, 16, (1, 3))):
        nn.init.zeros_(conv.weight).grad = gradient.view(conv.weight.shape)
        co.create("muon", conv, head=(), lr=1.0, compile=False).step()
        changes.append(conv.weight.flatten())
    assert_near(*changes, 1e-6, "the change")


def train(opt, model, steps):
    for step in steps:
        set_grads(list(model.parameters()), make_grads(list(model.parameters()), step))
        opt.step()


def test_a_checkpoint_with_the_groups_of_an_earlier_release_goes_on_as_it_began():
    model = nn.ModuleDict(dict(conv=nn.Conv1d(8, 8, 3), lm_head=nn.Linear(8, 9)))
    model["gate"] = nn.Linear(8, 1)
    named = dict(model.named_parameters())
    earlier = [
        (["conv.weight", "lm_head.weight"], dict(use_muon=True)),
        (["gate.weight"], dict(use_muon=False)),
        (["conv.bias", "lm_head.bias", "gate.bias"], dict(use_muon=False, weight_decay=0.0)),
    ]
    groups = [{"params": [(f"module.{n}", named[n]) for n in names], **o} for names, o in earlier]
    source = co.Muon(groups, lr=0.02, compile=False)
    train(source, model, range(2))
    other, saved = copy.deepcopy(model), through_file(source.state_dict())
    target = co.create("muon", other, compile=False)
    target.prepare()

    before = names_by_group(target)
    with pytest.raises(ValueError, match="momentum_buffer"):
        target.load_state_dict(saved | {"state": {0: {"momentum_buffer": torch.zeros(2)}}})
    assert names_by_group(target) == before and target.param_groups[0]["matrix_view"] == "filters"

    with pytest.warns(UserWarning, match="'conv.weight' and 1 more"):
        target.load_state_dict(saved)
    train(source, model, range(2, 4))
    train(target, other, range(2, 4))
    assert_identical(snapshot(target), snapshot(source))


def test_it_takes_a_class_or_a_rule():
    class Mine(co.AdamW):
        def __init__(self, params, **options):
            super().__init__(params, **options)

    def rule(x):
        return x.weight * (1 - x.hyper("weight_decay")) - x.hyper("lr") * x.grad

    model = nn.Linear(1, 1)
    opt = co.create(Mine, model, weight_decay=0.2, compile=False)
    assert type(opt) is Mine and [g["weight_decay"] for g in opt.param_groups] == [0.2, 0]
    for param in model.parameters():
        nn.init.ones_(param).grad = torch.ones_like(param)
    co.create(rule, model, lr=0.25, weight_decay=0.5, compile=False).step()
    assert (model.weight.item(), model.bias.item()) == (0.25, 0.75)
    with pytest.raises(TypeError, match=r"cannot build torch\.optim"):
        co.create(torch.optim.AdamW, model)
