import re

import jax
import mpmath
import numpy as np
import pytest
from support import rows_of

from dpjax import noisyhead
from dpjax.privacy import seeded_key
from dpjax.sweep.experiment import experiment_files
from dpjax.sweep.grid import read_request
from dpjax.sweep.points import group_jobs, prepare_points


def points_of(name, *words):
    request = read_request([f"experiment={name}", *words], None)
    points, failures = prepare_points(request.experiment, request.configs(), "")
    assert not failures
    return request.experiment, points


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in experiment_files(None)
        if not re.search(
            "^text_|_libraries$|^memory_mnist$|_llm$|_table$|_file$|^attention_(intents|store)$",
            name,
        )
    ],
)
@pytest.mark.slow
@pytest.mark.guards
def test_every_grid_prepares_and_quick_is_smaller(name):
    assert len(points_of(name)[1]) > len(points_of(name, "quick=true")[1]) > 0


def test_low_dim_derives_the_papers_values_and_shares_its_data():
    experiment, points = points_of("noisyhead_low_dim")
    assert len(group_jobs(experiment, points)) == 7
    published = {
        p.config.N: (p.config.L, p.config.T) for p in points if p.config.method == "published"
    }
    assert (published[1000], published[4000]) == ((31, 44), (63, 39))
    given = points_of("noisyhead_low_dim", "L=10", "T=3")[1]
    assert {(point.config.L, point.config.T) for point in given} == {(10, 3)}


def test_vary_moves_one_key_at_a_time():
    points = points_of(
        "noisyhead_transformer", "method=transformer", "attention=linear", "N=500,16000"
    )[1]
    base = {"N": 16000, "layers": 3, "epsilon": 1}
    moved = [[key for key in base if getattr(p.config, key) != base[key]] for p in points]
    assert sorted(map(tuple, moved)) == sorted(
        [(), ("N",), *[("layers",)] * 3, *[("epsilon",)] * 2]
    )


@pytest.mark.slow
def test_low_dim_at_the_headline_point(dpjax):
    words = ["method=published,noisyhead", "N=1e3", "epsilon=1", "trials=200", "out=out"]
    assert dpjax("run", "experiment=noisyhead_low_dim", *words, "wandb.mode=disabled").status == 0
    risk = rows_of("out").groupby("method").excess_risk.mean()
    assert risk["published"] == pytest.approx(0.7407, rel=0.1)
    assert risk["noisyhead"] <= 2e-4


def test_ridge_with_a_poisoned_prompt_matches_exact_arithmetic():
    others = noisyhead.sample_features(seeded_key(0), 30, 5, 2)
    one = noisyhead.Features(*map(jax.numpy.array, ([[1.2, 0.7]], [[2e8, 3e8]], [2.5e8])), L=5)
    both = jax.tree.map(lambda *parts: np.concatenate(parts).astype(float), one, others)
    with mpmath.workdps(60):
        z = mpmath.matrix(np.einsum("ni,nj->nij", both.query, both.context).reshape(31, 4))
        exact = mpmath.lu_solve(z.T * z + 0.31 * mpmath.eye(4), z.T * mpmath.matrix(both.target))
    single = jax.tree.map(np.float32, both)
    head = noisyhead.fit(seeded_key(0), single, epsilon=1, delta=1e-5, method="ridge", lam=0.01)
    np.testing.assert_allclose(head.gamma.ravel(), list(map(float, exact)), atol=1e-5)
