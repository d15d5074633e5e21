"""Mechanisms that hang, crash, print, cannot be copied or keep a random state of their own."""

import itertools
import os
import runpy
import threading
import time

import jax
import numpy as np
import psutil
import pytest

from dpjax.audit import audit, search, workers
from dpjax.audit.bounds import Rule
from dpjax.audit.counting import Plan
from dpjax.audit.sampler import Sampler

pytestmark = pytest.mark.slow
OPTIONS = {"bounds": (0, 1), "epsilon": 1, "out": None, "seconds": 600, "runs": 20_000}
ROWS = np.full(3, 0.5)
RNG = np.random.default_rng(0)


def total(rng, rows):
    return round(np.nan_to_num(rows).clip(0, 1).sum() + rng.laplace())


@pytest.fixture(autouse=True)
def _no_worker_is_left():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


@pytest.mark.guards
def test_a_mechanism_that_never_returns():
    found = search(lambda key, rows: sum(itertools.count()), ROWS, **OPTIONS | {"seconds": 3})
    assert (found.verdict, found.lower_bound) == ("inconclusive", 0)


def hangs_on_nan(key, rows):
    while np.isnan(rows).any():
        pass
    print("chatter")
    return total(np.random.default_rng(key), rows)


def hangs_in_jax(key, rows):
    safe = jax.lax.while_loop(lambda x: jax.numpy.isnan(x).any(), jax.numpy.sin, rows)
    return (safe.clip(0, 1).sum() + jax.random.laplace(key)).round()


def crashes_on_nan(key, rows):
    return os._exit(3) if np.isnan(rows).any() else total(np.random.default_rng(key), rows)


@pytest.mark.parametrize(
    ("mechanism", "words"),
    [
        (hangs_on_nan, "did not return in time on"),
        (hangs_in_jax, "did not return in time on"),
        (crashes_on_nan, "ended its process"),
    ],
)
def test_one_bad_pair_is_left_out(mechanism, words):
    found = search(mechanism, ROWS, **OPTIONS)
    assert (found.verdict, found.lower_bound > 0.7) == ("no violation found", True)
    assert words in str(found)


@pytest.mark.guards
def test_workers_share_the_runs_and_never_their_noise(tmp_path):
    def logged(key, rows):
        with (tmp_path / str(os.getpid())).open("a") as file:
            print(RNG.random(), np.random.random(), sep="\n", file=file)
        return total(RNG, rows)

    found = search(logged, ROWS, **OPTIONS | {"workers": 2, "host": True, "runs": 8000})
    assert not found.violated
    logs = [path.read_text().split() for path in tmp_path.iterdir()]
    assert len(logs) == 2
    assert min(map(len, logs)) > 1000
    # A heat runs all its pairs on the same keys. The last test's runs must all be new.
    counted = [draw for log in logs for draw in log[-3000:]]
    assert len(set(counted)) == len(counted)


def test_a_state_that_cannot_be_seeded_keeps_to_one_core():
    seeds = itertools.count()
    found = search(
        lambda key, rows: total(np.random.default_rng(next(seeds)), rows), ROWS, **OPTIONS
    )
    assert "every copy would repeat" in str(found)
    assert not found.violated


def test_a_slow_mechanisms_own_state_is_seen_too():
    def probed():
        seeds = itertools.count()

        def slow(key, x):
            time.sleep(0.16)
            return np.random.default_rng(next(seeds)).laplace(x)

        plan = Plan(slow, None, 1, Rule(0, 0.95, False), 60, 100, 0, host=True)
        return Sampler(plan, (0.0, 1.0)).probe((0.0, 1.0))

    assert workers._share_noise([probed(), probed()])


def test_what_cannot_be_copied_runs_here():
    lock = threading.Lock()

    def locked(key, x):
        with lock:
            return total(np.random.default_rng(key), x)

    found = audit(locked, np.zeros(1), np.ones(1), epsilon=0.5, seconds=600)
    assert found.violated
    assert "cannot be copied" in str(found)


def test_a_closure_and_its_pytree_are_saved_for_the_script(tmp_path):
    def mechanism(key, data):
        return total(np.random.default_rng(key), data[0]) + 9 * data[1].sum()

    found = search(mechanism, (ROWS, ROWS), **OPTIONS | {"out": tmp_path})
    with pytest.raises(SystemExit, match="1"):
        runpy.run_path(str(found.script))


def test_a_fault_on_inputs_that_are_far_slower():
    def slow_where_it_leaks(key, rows):
        if not rows[:-1].any():
            time.sleep(0.1)
            return rows[-1]
        return total(np.random.default_rng(key), rows)

    assert search(slow_where_it_leaks, ROWS, **OPTIONS | {"seconds": 120}).violated
