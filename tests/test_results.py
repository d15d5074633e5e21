"""The manual's tables of results, and the README's, say what was measured."""

import json

import pandas as pd
import pytest
import write_results
from pages import read_part
from result_tables import TABLES
from write_results import README, STORED, find_commands, outcome, read_cell, show

MEASURED = json.loads(STORED.read_text("utf-8"))


def test_the_tables_agree_with_the_stored_results():
    parts = list(write_results.written_parts(MEASURED))
    assert README in [page for page, _, _ in parts]
    for page, text, name in parts:
        assert read_part(page, name).strip() == text, "run scripts/write_results.py wording"


def test_the_commands_on_the_pages_are_those_that_were_run():
    found = find_commands()
    assert found.keys() == TABLES.keys()
    for name, measured in MEASURED.items():
        assert found[name][1] == measured["commands"], f"run scripts/write_results.py {name}"


def test_no_two_commands_share_a_folder():
    commands = [command for _, own in find_commands().values() for command in own]
    assert len(set(map(write_results.output_of, commands))) == len(commands)


def test_a_cell_is_one_point():
    points = pd.DataFrame({"method": ["a", "a"], "N": [1, 2], "e": [1, 5], "e_high": [2, 5.5]})
    assert read_cell(points, "y=e N=1 method=a N=2") == [5, 0.5]
    assert read_cell(points, "y=e method=b") == ""
    with pytest.raises(ValueError, match="2 points"):
        read_cell(points, "y=e method=a")


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        ([0.04168, 0.0014], "0.042 ± 0.001"),
        ([0.652, 0.24], "0.65 ± 0.24"),
        ([1.94e-5, 3.1e-6], "1.9e-5 ± 0.3e-5"),
        ([0.5, 0.0097], "0.50 ± 0.01"),
        ([0.0054, 0.015], "0.005 ± 0.015"),
        ([12.94, 0], "12.9"),
        ([0, 0], "0"),
    ],
)
def test_a_mean_has_the_digits_that_its_interval_allows(cell, text):
    assert show(cell) == text


def test_an_outcome_needs_a_gap_beyond_the_intervals():
    assert outcome([10, 3], [14.9, 4], higher_wins=False) == "A tie"
    assert outcome([10, 3], [15.1, 4], higher_wins=False) == "A win"
    assert outcome([10, 3], [15.1, 4], higher_wins=True) == "A loss"
