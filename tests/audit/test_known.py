"""The published mechanisms, other libraries' and our own, under a search."""

import importlib.util

import pandas as pd
import pytest

from dpjax import memory, noisyhead
from dpjax.audit.methods import SEARCHED, audit_pairs, hardest
from dpjax.privacy import Mechanism

pytestmark = pytest.mark.slow
CORRECT = "mechanism=NoisyHist1,NoisyMax1,NoisyMax2,Mean epsilon=1 calls=2e5 workers=0 trials=50"


@pytest.fixture
def run(dpjax):
    def points(name, *words):
        outcome = dpjax("run", f"experiment={name}", "wandb.mode=disabled", *words)
        assert outcome.status == 0, outcome.err
        return pd.read_csv(f"runs/{name}/summary.csv").set_index("mechanism")

    return points


@pytest.mark.guards
def test_the_subtlest_is_caught(run):
    assert run("audit_search", "mechanism=SVT4", "trials=1", "workers=0").violated.all()


def test_all_are_caught_on_five_seeds(run):
    points = run("audit_search")
    assert (points.violated == 1).all()
    assert (points.calls_used <= 10**7).all()


def test_the_bounds_reach_dp_snipers(run):
    theirs = {"NoisyMax1": 0.092, "NoisyMax2": 0.098, "NoisyMax3": 0.248, "NoisyMax4": 0.346}
    theirs |= {"SVT1": 0.086, "SVT3": 0.172, "SVT4": 0.169, "SVT5": 1.76, "SVT6": 0.272}
    points = run(
        "audit_search", f"mechanism={','.join(theirs)}", "calls=1e8", "stop_early=false", "trials=1"
    )
    assert (points.lower_bound >= 0.9 * pd.Series(theirs)[points.index]).all()
    assert (points.right == 1).all()


def test_false_alarms_over_200_searches(run):
    points = run("audit_search", *CORRECT.split())
    assert points.trials.sum() == 200
    assert points.violated.mean() <= 0.05
    assert (points.lower_bound > 0.7).all()


@pytest.mark.parametrize(
    "name",
    [
        "diffprivlib.regression",
        "diffprivlib.mean",
        "diffprivlib.regression_symmetric",
        "opendp.laplace",
    ],
)
def test_other_libraries(run, name):
    if not importlib.util.find_spec(library := name.partition(".")[0]):
        pytest.skip(f"{library} is not installed; diffprivlib 0.6.6 needs scikit-learn 1.6")
    words = ["epsilon=1", "seconds=120", "last_bits=true", "trials=1"]
    assert run("audit_search", f"mechanism={name}", *words).right.all()


def test_a_search_finds_what_a_familys_pairs_miss():
    def leaky(problem):
        """It shows a memory at the corner of the unit square, where no hand-picked one lies."""
        inner = memory.FAMILY.build("ratio", problem)

        def kernel(key, data):
            return inner.kernel(key, data), (data[0] == 1).all(1).any()

        return Mechanism(kernel, inner.guarantee)

    found = audit_pairs(
        hardest(memory.FAMILY, leaky, 1, 1e-3), epsilon=1, delta=1e-3, runs=10**4, seconds=60
    )
    assert [name for name, each in found.items() if each.violated] == [SEARCHED]
    (_, queries), (_, others) = found[SEARCHED].neighbours
    assert not queries.any()
    assert not others.any()


def test_the_command_adds_a_search_to_ours(dpjax):
    outcome = dpjax("audit", f"{noisyhead.FAMILY.name}.noisyhead", "--runs", 2e4, "--seconds", 30)
    assert outcome.status == 0
    assert SEARCHED in outcome.out
