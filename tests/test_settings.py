import math
from pathlib import Path

import pytest

from dpjax import InputError
from dpjax.overrides import parse_values
from dpjax.settings import coerce


def values(text, kind):
    return [coerce("key", value, kind, optional=True) for value in parse_values("key", text, kind)]


@pytest.mark.parametrize(
    ("text", "kind", "expected"),
    [
        ("1e5,2_000", int, [100_000, 2000]),
        ("range(1,30,10)", int, [1, 11, 21]),
        ("9007199254740993", int, [2**53 + 1]),
        ("1/1000,1,inf", float, [0.001, 1.0, math.inf]),
        ("null", float, [None]),
        ("True", bool, [True]),
        ("007,1e5,größe", str, ["007", "1e5", "größe"]),
        ("Blood pressure (mm)", str, ["Blood pressure (mm)"]),
        ("'a, b',c", str, ["a, b", "c"]),
        ("${oc.env:HOME}", str, ["${oc.env:HOME}"]),
        ("[a, b]", str, ["[a, b]"]),
        ("My Data (1).csv", Path, [Path("My Data (1).csv")]),
    ],
)
def test_values_take_their_keys_type(text, kind, expected):
    found = values(text, kind)
    assert found == expected
    assert list(map(type, found)) == list(map(type, expected))


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("1.5", int),
        ("inf", int),
        ("true", int),
        ("1/0", float),
        ("abc", float),
        ("1,,2", int),
        ("", str),
        ("range(3,1)", int),
        ("[1,2]", int),
        ("1e30", int),
    ],
)
def test_wrong_values_name_the_key(text, kind):
    with pytest.raises(InputError, match="key"):
        values(text, kind)


def test_yamls_text_for_numbers_is_read():
    assert [coerce("key", text, float) for text in ("inf", "1e-5")] == [math.inf, 1e-5]
