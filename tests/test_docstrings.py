"""Every public name has a docstring that agrees with its signature."""

import dataclasses
import inspect
import re
import tomllib
from pathlib import Path

import pytest
from pages import DOCS, read_part
from write_api import LISTED, public_names, reference

ROOT = Path(__file__).parents[1]
PUBLIC = dict(public_names())
CALLABLES = [name for name, value in PUBLIC.items() if callable(value)]


def section(value, title):
    """The text under a heading of its own docstring, and never of an inherited one."""
    found = re.search(rf"^{title}:\n((?: +.*\n|\n)*)", inspect.cleandoc(value.__doc__) + "\n", re.M)
    return found[1] if found else ""


def documented(value, title):
    return re.findall(r"^    \*{0,2}(\w+): \S", section(value, title), re.M)


def parameters(value):
    if inspect.isclass(value) and not hasattr(value, "_fields"):
        value = value.__init__
        if not inspect.isfunction(value) or value.__module__ == "typing":  # an error or a protocol
            return []
    return [name for name in inspect.signature(value).parameters if name != "self"]


def has_attribute(kind, name):
    if hasattr(kind, name) or name in inspect.get_annotations(kind):
        return True
    return not dataclasses.is_dataclass(kind) and re.search(
        rf"self\.{name}\b", inspect.getsource(kind)
    )


def test_every_kind_of_name_is_found():
    assert PUBLIC.keys() >= {
        "dpjax.InputError",
        "dpjax.privacy.calibrate",
        "dpjax.privacy.Mechanism.__call__",
        "dpjax.attention.range_query",  # under jit
        "dpjax.attention.layer.PrivateCrossAttention.release",
        "dpjax.memory.Retrieval.answers",
    }


@pytest.mark.parametrize("name", PUBLIC)
def test_it_opens_with_a_sentence(name):
    assert (PUBLIC[name].__doc__ or "").partition("\n")[0].endswith(".")


@pytest.mark.parametrize("name", CALLABLES)
def test_the_documented_arguments_are_the_signatures(name):
    value = PUBLIC[name]
    arguments, attributes = documented(value, "Args"), documented(value, "Attributes")
    if inspect.isclass(value) and not arguments:
        arguments = [each for each in attributes if each in parameters(value)]
    assert arguments == parameters(value)
    assert [each for each in attributes if not has_attribute(value, each)] == []


@pytest.mark.parametrize("name", [name for name in CALLABLES if not inspect.isclass(PUBLIC[name])])
def test_it_says_what_it_returns(name):
    returns = inspect.signature(PUBLIC[name]).return_annotation is not None
    assert bool(section(PUBLIC[name], "Returns").strip()) == returns


def test_the_examples_of_every_public_package_run_by_default():
    options = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["pytest"]
    packages = {name.replace(".", "/") for name in LISTED}
    folders = {path for path in packages if (ROOT / path).is_dir()}
    assert folders <= set(options["ini_options"]["testpaths"])


@pytest.mark.slow
@pytest.mark.guards
def test_the_api_page_is_up_to_date():
    assert read_part(DOCS / "api.md").strip() == reference(), "run python scripts/write_api.py"
