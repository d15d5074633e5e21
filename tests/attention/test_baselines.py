"""The experiments' private baselines keep to their budget, and learn what they should."""

import math

import numpy as np
import pytest

from dpjax import attention
from dpjax.attention.problem import Context
from dpjax.experiments.attention.classifying import probe
from dpjax.privacy import seeded_key

SIZES = {"N": 600, "D": 4, "Dv": 3, "keys": 1.0, "values": 1.0, "labels": True, "delta": 1e-5}


@pytest.mark.parametrize("adjacency", ["replace-one", "add_remove"])
def test_the_probe_spends_its_budget(adjacency):
    guarantee = probe(attention.Problem(epsilon=2, **SIZES), adjacency=adjacency).guarantee
    assert 1.99 < guarantee.epsilon <= 2
    assert (guarantee.delta, guarantee.adjacency) == (1e-5, adjacency)


@pytest.mark.slow
@pytest.mark.parametrize("epsilon", [2, math.inf])
def test_the_probe_learns_labels_far_from_the_origin(epsilon):
    y = np.arange(600) % 3
    K = np.float32(np.eye(3, 4)[y] / 2 + [0, 0, 0, 0.8])
    built = probe(attention.Problem(epsilon=epsilon, **SIZES))
    answers = built(seeded_key(0), Context.of(K, np.eye(3, dtype="f")[y], K[:3]))
    assert answers.argmax(1).tolist() == [0, 1, 2]


def test_per_query_gives_each_query_its_full_weight():
    """A query at 0 weighs every row 1, although another query's logits could reach 8."""
    built = attention.mechanism(
        "per_query", D=1, Dv=1, scale=8, max_queries=400, epsilon=1, delta=1e-5
    )
    answers = built(seeded_key(0), (np.zeros((400, 1)), np.ones((5000, 1)), np.zeros((5000, 1))))
    assert answers.std() == pytest.approx(built.settings["noise_std"] / 5000, rel=0.12)
