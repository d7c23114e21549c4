"""Takes apart the Python module that Inductor writes around its kernels.

We never run that module for real. Its `call` is run once on stand-ins, to learn what it launches.
"""

import ast
from typing import NamedTuple


class WrapperWritten(Exception):
    """Stops Inductor before it builds and loads what it has written."""


class InductorWrapper(NamedTuple):
    # The C++ or Triton source of each kernel, by the name under which `call` launches it.
    kernels: dict[str, str]
    # The source of the function `call`.
    call: str


def parse_wrapper(source: str, dropped: tuple[str, ...] = ()) -> InductorWrapper:
    """`call` no longer selects a device, and loses the statements that start with `dropped`."""
    call, kernels = None, {}
    for node in ast.parse(source).body:
        match node:
            case ast.FunctionDef(name="call"):
                call = node
            case ast.Assign(
                targets=[ast.Name(id=name)],
                value=ast.Call(
                    func=ast.Attribute(value=ast.Name(id="async_compile")),
                    args=[_, ast.Constant(value=str(code))],
                ),
            ):
                kernels[name] = code
    assert call is not None

    statements = []
    for node in call.body:
        statements += node.body if isinstance(node, ast.With) else [node]
    dropped = ("torch.cuda.set_device", *dropped)
    call.body = [node for node in statements if not ast.unparse(node).startswith(dropped)]
    return InductorWrapper(kernels, ast.unparse(call))
