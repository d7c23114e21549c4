from types import SimpleNamespace
from unittest import mock

from compiled_optim.backends.orders import orders
from compiled_optim.runtime import compile_mode


def kernels_arrive(has_come):
    """Within this context a build in the background ends when `has_come()` says so."""
    gate = SimpleNamespace(
        is_known=orders.is_known,
        withdraw=orders.withdraw,
        have_arrived=lambda keys: has_come() and orders.wait(keys),
    )
    return mock.patch.object(compile_mode, "orders", gate)
