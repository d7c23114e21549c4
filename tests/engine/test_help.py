"""What `help` shows of an optimizer."""

import inspect
import re

import pytest

import compiled_optim as co
from compiled_optim.optimizers.keywords import Extras

CLASSES = [
    cls
    for cls in map(vars(co).get, co.__all__)
    if inspect.isclass(cls) and issubclass(cls, co.RuleOptimizer | co.SGDLARS)
]


@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
def test_the_shared_keywords_are_described_once(cls):
    for keyword in Extras.__annotations__:
        assert len(re.findall(rf"^    {keyword}: ", inspect.getdoc(cls), re.MULTILINE)) == 1
