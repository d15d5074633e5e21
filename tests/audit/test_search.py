"""A search finds faults from an ordinary input, and accuses nothing that is correct."""

import json
import runpy
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from support import assert_refused

from dpjax import InputError, privacy
from dpjax.audit import assert_no_violation, audit, search
from dpjax.audit.pairs import why_not_adjacent

HERE = {"epsilon": 1, "workers": 0, "out": None, "seconds": 600, "runs": 10**5}
ROWS = np.random.default_rng(0).uniform(0.3, 0.7, 9)


def noisy(key, value, scale=1.0):
    """On a grid, so that the last bits tell nothing."""
    return np.round(8 * (value + np.random.default_rng(key).laplace(scale=scale)))


def total(key, rows):
    return noisy(key, np.nan_to_num(rows).clip(0, 1).sum())


def median(key, rows):
    return noisy(key, sorted(rows.clip(0, 1))[len(rows) // 2], 0.05)


def mean_of_answers(key, rows):
    """Its noise suits all the rows, and not the few that may be left."""
    kept = rows[~np.isnan(rows)].clip(0, 1)
    return noisy(key, len(rows) * (kept.mean() if len(kept) else 0.5))


FAULTS = {
    "gaps": (mean_of_answers, {}, "rows with gaps"),
    "median": (median, {"outside": False}, "rows at two corners"),
    "clipped above only": (lambda key, x: total(key, x) + min(x.min(), 0), {}, "outside=False"),
    "NaN gets through": (lambda key, x: noisy(key, x.clip(0, 1).sum()), {}, "holds NaN"),
    "empty": (lambda key, x: len(x) and total(key, x), {"adjacency": "add_remove"}, "no other"),
}


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("median", "gaps") else pytest.param(name, marks=pytest.mark.slow)
        for name in FAULTS
    ],
)
def test_patterns_find_the_fault(name):
    mechanism, options, words = FAULTS[name]
    found = search(mechanism, ROWS, bounds=(0, 1), **HERE | options)
    assert found.violated
    assert words in str(found)
    adjacency = options.get("adjacency", "replace")
    assert audit(mechanism, *found.neighbours, adjacency=adjacency, epsilon=1, runs=1000).violated


def test_an_example_may_be_a_dataframe_with_gaps():
    """Gaps are then ordinary, and so are tried within the bounds."""
    example = pd.DataFrame({"score": [0.2, np.nan, 0.9, 0.4], "visits": [1, 2, 3, 4]})
    example["age"] = pd.array([30, None, 50, 60], "Int64")
    example["town"], example["paid"] = ["Ayr", "Ely", None, "Ayr"], [True, False, True, True]
    example["plan"] = pd.Categorical(["a", "b", "a", "b"], ["b", "a"])
    seen = []

    def mechanism(key, frame):
        seen.append(frame)
        scores = frame.score.dropna().clip(0, 1)
        return privacy.add_laplace_noise(key, scores.mean() if len(scores) else 0.5, 0.5)

    options = HERE | {"bounds": {"score": (0, 1), "age": (18, 99)}, "outside": False, "runs": 0}
    found = search(mechanism, example, **options)
    assert found.violated
    assert "This pair" not in str(found)
    assert not why_not_adjacent(*found.neighbours, "replace")
    pd.testing.assert_frame_equal(seen[0][:-1], example[:-1])
    for frame in seen:
        assert frame.dtypes.equals(example.dtypes)
        assert frame.age.dropna().between(18, 99).all()
        assert set(frame.town.dropna()) <= {"Ayr", "Ely"}


@pytest.mark.slow
@pytest.mark.guards
@pytest.mark.parametrize("adjacency", ["replace", "add_remove", "l1", "linf"])
def test_every_pair_is_adjacent_and_of_the_examples_form(adjacency, monkeypatch):
    from dpjax.audit.space import Space

    def inputs(self, pair):
        seen.append(real(self, pair))
        return seen[-1]

    seen, real = [], Space.inputs
    monkeypatch.setattr(Space, "inputs", inputs)
    example = {"x": np.full((3, 2), 0.1, np.float32), "n": np.uint8([1, 2, 3]), "y": [0.5] * 3}
    bounds = {"x": ([0, -1], [0.3, 2]), "n": (0, 7), "y": (0.5, 9)}
    options = HERE | {"adjacency": adjacency, "bounds": bounds, "outside": False, "host": True}
    found = search(lambda key, data: int(key[0] % 2), example, **options | {"runs": 30_000})
    assert found.verdict == "no violation found"
    assert found.runs <= 30_000
    assert len(seen) > 50
    for pair in seen:
        assert not why_not_adjacent(*pair, adjacency)
        for data in pair:
            assert (data["x"].dtype, data["n"].dtype, type(data["y"])) == ("float32", "uint8", list)
            for name, (low, high) in bounds.items():
                assert np.all((np.float32(low) <= data[name]) & (data[name] <= np.float32(high)))


@pytest.mark.slow
@pytest.mark.parametrize("width", [24, 200])
def test_it_climbs_to_a_corner_that_no_pattern_has(width):
    """Of 2²⁴ or 2²⁰⁰ corners, the worst gives ε=1.25."""
    rng = np.random.default_rng(0)
    weights = rng.choice([-1, 1], width)

    def mechanism(key, rows):
        return (rows.clip(-1, 1) @ weights).sum() / width + 1.6 * jax.random.laplace(key)

    options = HERE | {"runs": 2 * 10**6, "bounds": (-1, 1), "outside": False, "last_bits": False}
    found = search(mechanism, rng.uniform(-1, 1, (4, len(weights))), **options)
    assert 1 < found.lower_bound <= 1.25


@pytest.mark.slow
def test_it_finds_the_last_bits_and_can_overlook_them():
    def textbook(key, rows):
        return rows.clip(0, 1).sum() + jax.random.laplace(key)

    options = HERE | {"runs": 10**6, "bounds": (0, 1), "outside": False}
    found = search(textbook, ROWS, **options)
    assert (found.violated, found.score) == (True, "the floats' last bits")
    found = search(textbook, ROWS, **options, last_bits=False)
    assert (found.verdict, found.lower_bound > 0.9) == ("no violation found", True)


@pytest.mark.slow
def test_a_seed_repeats_a_search_and_going_on_raises_its_bound():
    options = HERE | {"bounds": (0, 1), "epsilon": 0.3, "runs": 60_000}
    first, again = (search(total, ROWS, **options) for _ in range(2))
    assert (first.lower_bound, first.runs) == (again.lower_bound, again.runs)
    longer = search(total, ROWS, **options, stop_early=False)
    assert 0.3 < first.lower_bound < longer.lower_bound <= 1
    assert first.runs < longer.runs


@pytest.mark.slow
@pytest.mark.guards
def test_the_assertion(tmp_path):
    def picky(key, rows):
        if np.isnan(rows).any():
            raise ValueError("no NaN, please")
        return total(key, rows)

    options = {"bounds": (0, 1), "workers": 0, "runs": 20_000, "seconds": 600}
    assert "no NaN, please" in str(assert_no_violation(picky, ROWS, epsilon=1, **options))
    with pytest.raises(AssertionError, match=r"(?s)^violated.*reproduce\.py"):
        assert_no_violation(picky, ROWS, epsilon=0.3, out=tmp_path, **options)
    with pytest.raises(AssertionError, match=r"(?s)^inconclusive.*the same in every run"):
        assert_no_violation(lambda key, rows: None, ROWS, epsilon=1, **options)


def test_an_audit_stops_once_it_has_its_proof(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 0)
    found = audit(lambda key, x: noisy(key, x), 0.0, 9.0, epsilon=1, seconds=600, host=True)
    assert found.violated
    assert found.runs < 5000


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"adjacency": "swap"}, "unknown adjacency"),
        ({"bounds": (1, 0)}, "the low one first"),
        ({"bounds": ([0, 0], [1, 1])}, r"bounds must be \(low, high\)"),
        ({"bounds": (1, 1), "outside": False}, "no two inputs"),
        ({"example": ROWS * np.nan, "adjacency": "l1"}, "have no distance"),
        ({"example": ROWS[:0]}, "empty"),
        ({"example": ["a", "b"]}, "real numbers"),
        ({"example": (ROWS, ROWS[1:])}, "the same number of rows"),
        ({"seconds": -1}, "seconds must be above 0"),
        ({"workers": 10**12}, "workers may be up to"),
        ({"epsilon": None}, "give the epsilon"),
        ({"mechanism": lambda key, x: 1 / 0}, "raised ZeroDivisionError"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(InputError, match=words):
        search(**{"mechanism": total, "example": ROWS, "host": True} | HERE | options)


MINE = """
import numpy as np

def release(key, rows):
    return round(rows.clip(0, 1).sum() + np.random.default_rng(key).laplace(scale={}))
"""


@pytest.mark.slow
@pytest.mark.guards
def test_the_command_and_the_script_that_it_writes(dpjax, capsys):
    (folder := Path("it's {mine}")).mkdir()
    (folder / "mine.py").write_text(MINE.format(0.2))
    np.save("data.npy", ROWS)
    words = ["audit", f"{folder}/mine.py:release", "--like", "data.npy", "--epsilon", 1]
    assert_refused(dpjax(*words, "--bounds", 0, 1, "--bounds", 0, 1), "once for each of the")
    outcome = dpjax(*words, "--bounds", 0, 1, "--seconds", 600, "--out", "here")
    assert (outcome.status, outcome.out.split(":")[0]) == (1, "violated")
    assert "one core" not in outcome.out
    script = json.loads(Path("here/audit.json").read_text())["audits"][0]["script"]
    with pytest.raises(SystemExit, match="1"):
        runpy.run_path(script)
    assert capsys.readouterr().out.startswith("violated")
    (folder / "mine.py").write_text(MINE.format(1))
    mended = dpjax(
        *words[:2], "--epsilon", 1, "--neighbours", "here/A.npy", "here/B.npy", "--runs", 5000
    )
    assert mended.status == 0
