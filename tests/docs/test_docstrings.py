"""What `help` and the reference show of each public name."""

import doctest
import inspect
import re

import pytest

import compiled_optim as co
from compiled_optim.core.keywords import Extras
from compiled_optim.integrations.switch.status import is_on
from tests.docs.pages import ROOT

PUBLIC = {name: getattr(co, name) for name in co.__all__}
CALLABLES = [name for name, each in PUBLIC.items() if callable(each)]
OPTIMIZERS = [
    name
    for name, each in PUBLIC.items()
    if inspect.isclass(each) and issubclass(each, co.RuleOptimizer | co.SGDLARS)
]


def explanations(name, argument):
    text = inspect.cleandoc(PUBLIC[name].__doc__)
    return re.findall(rf"^    \**{argument}: \S", text, re.MULTILINE)


@pytest.mark.parametrize("name", CALLABLES)
def test_every_argument_is_explained(name):
    arguments = inspect.signature(PUBLIC[name]).parameters.keys() - {"extras"}
    assert PUBLIC[name].__doc__
    assert [argument for argument in arguments if not explanations(name, argument)] == []


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_shared_keywords_are_described_once(name):
    assert {len(explanations(name, keyword)) for keyword in Extras.__annotations__} == {1}


@pytest.mark.parametrize("name", ["graphed", "enable", "create", "chain"])
def test_the_example_runs_and_prints_what_it_shows(name):
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, {}, name, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted, f"the docstring of {name} has no example"
    assert not failed
    assert not is_on()


def test_the_reference_has_every_name():
    page = (ROOT / "docs" / "reference.md").read_text("utf-8")
    assert sorted(re.findall(r"^### `(\w+)`$", page, re.MULTILINE)) == sorted(PUBLIC)


def test_the_page_of_keywords_has_them_all():
    page = (ROOT / "docs" / "keywords.md").read_text("utf-8")
    assert [name for name in Extras.__annotations__ if f"\n| `{name}` |" not in page] == []
