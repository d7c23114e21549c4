"""Hooks and repr, as in torch.optim."""

from tests.support import make_grads, make_params
from tests.table import MAIN, STEP_KINDS, over


@over(STEP_KINDS, exhaustive=MAIN)
def test_step_hooks_run_once_around_the_update(config):
    params = make_params()
    opt = config.build(params)
    config.step(opt, params, make_grads(params, 2))  # SOAP's first step moves nothing
    start = params[0].detach().clone()
    moved = []

    def hook(optimizer, args, kwargs):
        assert optimizer is opt
        moved.append(not params[0].equal(start))

    handles = [opt.register_step_pre_hook(hook), opt.register_step_post_hook(hook)]
    config.step(opt, params, make_grads(params, 0))
    for handle in handles:
        handle.remove()
    config.step(opt, params, make_grads(params, 1))
    assert moved == [False, True]


@over(STEP_KINDS, exhaustive=MAIN)
def test_state_dict_hooks_run_in_order_and_may_replace_the_dict(config):
    opt = config.build(make_params())
    calls = []
    opt.register_state_dict_pre_hook(lambda _: calls.append("second"))
    opt.register_state_dict_pre_hook(lambda _: calls.append("first"), prepend=True)
    opt.register_state_dict_post_hook(lambda _, saved: {"inside": saved})
    opt.register_load_state_dict_pre_hook(lambda _, saved: saved["inside"])
    opt.register_load_state_dict_post_hook(lambda o: calls.append(o.param_groups[0]["lr"]))
    saved = opt.state_dict()
    saved["inside"]["param_groups"][0]["lr"] = 0.75
    opt.load_state_dict(saved)
    assert calls == ["first", "second", 0.75]


@over(STEP_KINDS, exhaustive=MAIN)
def test_repr_shows_the_class_and_groups(config):
    opt = config.build(config.groups(make_params()))
    text = repr(opt)
    assert text.startswith(type(opt).__name__)
    assert "Parameter Group 1" in text and f"lr: {config.options['lr']}" in text
