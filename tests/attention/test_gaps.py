"""Rows that cannot be used, and values far from zero."""

import math

import jax
import numpy as np
import pytest

from dpjax import InputError, attention, memory
from dpjax.privacy import seeded_key

NO_NOISE = {"epsilon": math.inf, "delta": 1e-5}


def test_rows_with_gaps_do_not_dilute_the_sketchs_answers():
    K, V = np.zeros((100, 1), np.float32), np.full((100, 1), 0.8, np.float32)
    V[:45] = np.nan
    release = jax.jit(lambda K, V: attention.release(seeded_key(0), K, V, **NO_NOISE))(K, V)
    assert attention.attend(release, [[0.0]]).item() == pytest.approx(0.8, abs=1e-5)
    assert release.rows == 100


def test_a_mechanism_refuses_a_bound_that_float32_would_blur():
    with pytest.raises(InputError, match="subtract a public offset"):
        attention.mechanism(D=1, Dv=1, values=(1.7e9, 1.7e9 + 100), **NO_NOISE)


def test_a_store_answers_with_times():
    with attention.Store(None, D=2, Dv=1, values=(1.7e9, 1.7e9 + 100), **NO_NOISE) as store:
        store.insert(range(10), np.ones((10, 2)), np.full((10, 1), 1.7e9 + 40))
        assert store.query(np.ones((1, 2))).item() - 1.7e9 == pytest.approx(40, abs=0.2)


def test_error_bars_are_narrow_around_times():
    bank, query = np.full((5000, 1), 1.7e9 + 40), [[1.7e9]]
    found = memory.retrieve(seeded_key(0), bank, query, r=60, T=1, epsilon=1, delta=1e-5)
    low, high = (end.item() - 1.7e9 for end in memory.error_bars(found, 0.999))
    assert 39 < low < 40 < high < 41
