"""Saves the options that torch's own tests give each optimizer, and those that it must refuse.

    python -m tests.optimizers.torch_configurations FILE

It is a process of its own, because importing torch's test library changes global settings.
"""

import sys
import types
import unittest

import torch


def main(path):
    # The library needs this package only as a base for its test classes.
    sys.modules["expecttest"] = types.SimpleNamespace(TestCase=unittest.TestCase)
    from torch.testing._internal.common_optimizers import optim_db

    found = {}
    for info in optim_db:
        errors = info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
        found[info.optim_cls.__name__] = {
            "good": [case.kwargs for case in info.optim_inputs_func(device="cpu")],
            "bad": [error.optimizer_error_input.kwargs for error in errors],
        }
    torch.save(found, path)


if __name__ == "__main__":
    main(sys.argv[1])
