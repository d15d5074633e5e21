"""The audit from inside catches a slight excess, and accuses no correct mechanism."""

import dataclasses
import json
import math
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.tree_util import Partial
from support import assert_refused

from dpjax import InputError, privacy
from dpjax.audit import audit, search
from dpjax.privacy import add_gaussian_noise, add_laplace_noise, noisy_sum, step_draws

BUDGET = {"epsilon": 1, "delta": 1e-5}
STD, STATED = privacy.calibrate(2.0, **BUDGET, unit="row")
A, B = np.float32([0.5, 0.25, -9]), np.float32([0.5, 0.25, 9])
ZEROS, SGD = np.zeros(3), optax.sgd(0.01)
COUNTS = np.float32([3, 4, 5, 6])


def inside(mechanism, a=A, b=B, **options):
    budget = {} if isinstance(mechanism, privacy.Mechanism) else BUDGET
    return audit(mechanism, a, b, runs=0, **budget | options)


def total(rows):
    return privacy.clip_value(rows, 1).sum()


def descent(std, steps=8, pull=0.0):
    def run(key, rows):
        weight = 0.0
        for step_key in jax.random.split(key, steps):
            weight += add_gaussian_noise(step_key, total(rows) - pull * weight, std) / 10
        return weight

    return run


def test_a_mechanism_inside_another_is_audited_at_any_delta():
    std, stated = privacy.calibrate(2.0, epsilon=1, delta=0.1, unit="row")
    inner = privacy.Mechanism(lambda key, x: noisy_sum(key, x, bound=1, std=std), stated)
    outer = privacy.Mechanism(lambda key, x: inner(key, x), stated)
    assert inside(outer).verdict == "no violation found"


@pytest.mark.parametrize("excess", [1, 1.002])
@pytest.mark.parametrize("kind", ["gaussian", "laplace", "loop", "stated"])
def test_an_excess_of_two_in_a_thousand(kind, excess):
    mechanism, options = {
        "gaussian": (lambda key, x: noisy_sum(key, x, bound=1, std=STD / excess) / 3, {}),
        "laplace": (lambda key, x: add_laplace_noise(key, total(x), 2 / excess), {"delta": 0}),
        "loop": (descent(STD * 8**0.5 / excess), {}),
        "stated": (privacy.Mechanism(descent(STD * 8**0.5 / excess, pull=9), STATED), {}),
    }[kind]
    found = inside(mechanism, **options)
    assert found.verdict == ("violated" if excess > 1 else "no violation found")
    expected = excess if kind == "laplace" else privacy.gaussian_epsilon(STD / 2 / excess, 1e-5)
    assert found.inside.epsilon == pytest.approx(expected, rel=1e-4)
    assert "(test_inside.py, line" in found.inside.site


def test_it_adds_up_calls_under_jit_scan_and_vmap_and_names_the_costliest():
    @jax.jit
    def release(key, rows):
        first, second, third = jax.random.split(key, 3)
        cheap = noisy_sum(first, rows, bound=1, std=20)
        costly = noisy_sum(second, rows, bound=1, std=4)

        def step(_, keys):
            return None, jax.vmap(lambda key: add_gaussian_noise(key, total(rows), 40))(keys)

        return cheap, costly, jax.lax.scan(step, None, jax.random.split(third, (2, 3)))[1]

    found = inside(release)
    assert (found.violated, found.inside.calls) == (True, 8)
    assert found.inside.mu == pytest.approx(2 * math.sqrt(20**-2 + 4**-2 + 6 * 40**-2), rel=1e-5)
    line = Path(__file__).read_text().splitlines()[int(found.inside.site.split()[-1][:-1]) - 1]
    assert line.strip().startswith("costly =")


def gaussian(key, rows, std=STD):
    return add_gaussian_noise(key, total(rows), std)


FAULTS = {
    "repeats the noise": lambda key, x: (gaussian(key, x[:2]), gaussian(key, x[2:])),
    "scale that depends on the data": lambda key, x: gaussian(key, x, STD * (10 + x[2])),
    "data goes past them": lambda key, x: gaussian(key, x) + 1e-2 * x[2],
    "not made alike": lambda key, x: add_gaussian_noise(key, np.zeros(1 + (x[2] > 0)), STD),
    "epsilon=inf": lambda key, x: add_gaussian_noise(key, np.sqrt(x).sum(), STD),
}


@pytest.mark.parametrize("words", FAULTS)
def test_calls_scales_and_outputs_must_match(words):
    found = inside(FAULTS[words])
    assert found.violated
    assert words in str(found)


def test_a_private_number_of_rows_must_not_show():
    def mean(key, rows):
        return gaussian(key, rows) / len(rows)

    assert inside(mean, A[:2], A).violated
    assert not inside(mean, A[:2], A, last_bits=False).violated


def noisy_max(key, counts):
    return add_laplace_noise(key, counts, 2.0).argmax()


def noisy_max_with_gap(key, counts):
    noisy = add_laplace_noise(key, counts, 2.0)
    return noisy.argmax(), jnp.diff(jnp.sort(noisy))[-1]


def sparse_vector(key, counts):
    first, second, third = jax.random.split(key, 3)
    above = add_laplace_noise(first, counts, 8.0) > add_laplace_noise(second, 5.0, 4.0)
    return above.argmax(), add_laplace_noise(third, counts[above.argmax()], 2.0)


def thresholded(key, names):
    """A name that one row holds passes with a chance below δ."""
    names, counts = np.unique(names, return_counts=True)
    noisy = np.asarray(add_laplace_noise(key, counts.astype(np.float32), 1.0))
    return {int(name): x for name, x in zip(names, noisy, strict=True) if x > 13}


def shares_of_noise(key, rows):
    return add_gaussian_noise(key, privacy.clip_value(rows, 1), STD / 3**0.5).sum()


def own_noise_too(key, rows):
    ours, own = jax.random.split(key)
    return gaussian(ours, rows, 0.6 * STD) + 0.8 * STD * jax.random.normal(own)


def noise_from_numpy_too(key, rows):
    return gaussian(key, rows, 0.6 * STD) + 0.8 * STD * np.random.default_rng().normal()


def own_sample(key, rows):
    """A tenth of the rows at ε=2.5 costs ln(1 + (e^2.5 − 1)/10), which is 0.75."""
    first, second = jax.random.split(key)
    chosen = jax.random.bernoulli(first, 0.1, rows.shape)
    return add_laplace_noise(second, total(rows * chosen), 0.8)


def discards_a_call(key, rows):
    first, second = jax.random.split(key)
    used = gaussian(first, rows)
    return jnp.where(True, used, gaussian(second, rows))


def one_key_for_both_arms(key, rows):
    first, second = jax.random.split(key)
    sign = add_laplace_noise(first, total(rows), 4.0)
    up, down = (add_laplace_noise(second, side * total(rows), 4.0) for side in (1, -1))
    return sign, jnp.where(sign > 0, up, down)


def figures_from_one_number(key, rows):
    """The number that is not clipped gets noise, and is never used."""
    used, _ = add_gaussian_noise(key, jnp.stack([total(rows), rows[2]]), STD)
    return used, used / 3, used**2


NAMES = np.repeat([1, 2, 3], [40, 40, 1])
CORRECT = {
    "noisy max": (noisy_max, COUNTS, COUNTS + 1),
    "noisy max with its gap": (noisy_max_with_gap, COUNTS, COUNTS + 1),
    "sparse vector": (sparse_vector, np.tile(COUNTS, 4), np.tile(COUNTS, 4) + 1),
    "a threshold paid from delta": (thresholded, NAMES[:-1], NAMES),
    "shares of noise": (shares_of_noise, A, B),
    "its own noise too": (privacy.Mechanism(own_noise_too, STATED), A, B),
    "noise from NumPy too": (noise_from_numpy_too, A, B),
    "its own sample": (own_sample, A, B),
    "a discarded call": (privacy.Mechanism(discards_a_call, STATED), A, B),
    "one key for both arms": (one_key_for_both_arms, A, B),
    "figures from one number": (figures_from_one_number, A, B),
    "a wrapped sum": (lambda key, x: gaussian(key, x, 1.0) % 1, A, B),
    "a whole number of periods": (lambda key, x: jnp.sin(np.pi * gaussian(key, x, 0.1)), A, B),
    "a size without its sign": (lambda key, x: abs(gaussian(key, x[2:], 1.0)), A, B),
    "a descent that forgets": (descent(STD, pull=10), A, B),
    "a descent that forgets a little": (descent(STD * 8**0.5 / 1.01, pull=1), A, B),
    "noise on a constant": (lambda key, x: x[2] / 9 + add_laplace_noise(key, 0.0, 2.0), A, B),
    "many small Laplace calls": (
        lambda k, x: add_laplace_noise(k, x, 50.0),
        *np.eye(2, 1) * np.ones(100),
    ),
}


@pytest.mark.parametrize("name", CORRECT)
@pytest.mark.slow
@pytest.mark.guards
def test_no_correct_mechanism_is_accused(name):
    found = [inside(*CORRECT[name], seed=seed) for seed in range(12 if "sample" in name else 2)]
    assert not any(each.violated for each in found)
    assert any(each.inside.verdict == "left to the statistical audit" for each in found)


def test_a_fold_is_no_excuse_beside_the_whole_value():
    def release(key, rows):
        noisy = gaussian(key, rows, 1.0)
        return noisy % 1, noisy**3

    assert inside(release).violated


def test_forgetting_does_not_excuse_a_loop_without_composition():
    assert inside(descent(STD, pull=1)).violated


def test_laplace_calls_that_delta_cannot_pay_for():
    """The optimal composition of 100 at 0.05 is near that of a Gaussian with μ=0.5, which is 2."""
    found = inside(lambda key, x: add_laplace_noise(key, x, 20.0), np.zeros(100), np.ones(100))
    assert found.violated
    assert 1.8 < found.lower_bound < 2


def test_a_leak_through_the_grid_is_diagnosed():
    found = audit(
        lambda key, x: x + add_laplace_noise(key, 0.0, 1.0), 0.0, 0.3, epsilon=1, runs=2000
    )
    assert (found.violated, found.score) == (True, "the floats' last bits")
    assert "drawn by dpjax.privacy on a constant" in found.notes[0]
    assert "draws noise on a constant" in found.inside.finding


def test_the_hook_touches_no_fresh_key_and_ends_with_the_audit():
    keys, fresh = [], []

    def mechanism(key, rows):
        keys.append(key)
        fresh.append(float(add_gaussian_noise(privacy.fresh_key(), 0.0, 1.0)))
        return gaussian(key, rows)

    assert inside(mechanism).inside.calls == 1
    assert len(set(fresh)) == len(fresh) > 1
    with pytest.raises(InputError, match="an audit that has ended"):
        gaussian(keys[0], A)


def loss(weights, record):
    return (record[0] @ weights - record[1]) ** 2


def training(adjacency="replace-one", loss=loss, params=ZEROS, N=40, width=3, **sizes):
    """Return the trainer, and a pair whose last record has a gradient that is always clipped."""
    sizes = {"steps": 70, "batch_size": 4} | sizes
    optimizer = sizes.pop("optimizer", SGD)
    train = privacy.dpsgd(
        loss, params, optimizer, N=N, clip=1, adjacency=adjacency, **sizes | BUDGET
    )
    x = np.random.default_rng(0).normal(size=(N, width)).astype(np.float32)
    b = x, np.r_[x[:-1, 0], 1e3].astype(np.float32)
    return train, (x, x[:, 0]) if adjacency == "replace-one" else (x[:-1], x[:-1, 0]), b


def tampered(train, **factors):
    """Return the trainer with parts of its plan multiplied, and its guarantee as it was."""
    plan, *rest = train.kernel.args
    changes = {k: type(getattr(plan, k))(getattr(plan, k) * x) for k, x in factors.items()}
    kernel = Partial(train.kernel.func, dataclasses.replace(plan, **changes), *rest)
    return dataclasses.replace(train, kernel=kernel)


@pytest.mark.parametrize(
    "adjacency", ["replace-one", pytest.param("add_remove", marks=pytest.mark.slow)]
)
def test_a_training_run(adjacency):
    train, a, b = training(adjacency)
    sound = inside(train, a, b).inside
    assert (sound.verdict, sound.calls) == ("covered", 70)
    assert 0.999 < sound.share <= 1
    for change, words in (
        ({"std": 1 / 1.002}, "by 1.00"),
        ({"steps": 71 / 70 + 1e-9}, "all the calls"),
        ({"threshold": 1.002}, "samples at the rate 0.1002"),
    ):
        found = inside(tampered(train, **change), a, b)
        assert found.violated
        assert words in str(found)


def prepared(train, prepare):
    return privacy.Mechanism(lambda key, data: train.kernel(key, prepare(*data)), train.guarantee)


def test_rows_may_be_reordered_before_training_but_not_mixed():
    train, a, b = training()
    b[1][-1] = -1e3 * np.sign(a[1][-1])
    for order in (lambda y: np.arange(len(y))[::-1], np.argsort):
        found = inside(prepared(train, lambda x, y, order=order: (x[order(y)], y[order(y)])), a, b)
        assert not found.violated
        assert "shuffle or sort" in found.inside.finding
    assert inside(prepared(train, lambda x, y: (x, y - y.mean())), a, b).violated


def test_a_small_leak_beside_many_noisy_numbers():
    def release(key, rows):
        return add_gaussian_noise(key, jnp.zeros(3000) + total(rows) / 1e3, STD), rows[2] / 100

    assert "data goes past them" in inside(release).inside.finding
    assert inside(release).violated


def test_a_sampler_that_takes_more_than_it_says(monkeypatch):
    words = step_draws.random_words
    monkeypatch.setattr(
        step_draws, "random_words", lambda *args: words(*args) // (1 + (args[1] == "taken"))
    )
    assert "its samples hold 0.2" in str(inside(*training(N=41, batch_size=5)))


@pytest.mark.slow
@pytest.mark.guards
def test_a_training_run_of_real_size():
    """An MLP of 100,000 weights with dropout. The fault first uses up its room for rounding."""
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(784, 128, rngs=rngs), nnx.relu, nnx.Dropout(0.1, rngs=rngs)
    model = nnx.Sequential(*layers, nnx.Linear(128, 1, rngs=rngs))

    def squared_error(model, record):
        return (model(record[0])[0] - record[1]) ** 2

    sizes = {"N": 5000, "width": 784, "steps": 200, "batch_size": 250}
    train, a, b = training(loss=squared_error, params=model, optimizer=optax.adam(1e-3), **sizes)
    sound = inside(train, a, b).inside
    assert (sound.verdict, 0.98 < sound.share <= 1) == ("covered", True), sound
    found = inside(tampered(train, std=sound.share / 1.002), a, b)
    assert (found.violated, round(found.inside.share, 3)) == (True, 1.002)
    assert "dpsgd.py" in found.inside.site


def test_the_search_chooses_the_pair():
    """Only where the columns' signs are those of the weights does the sum move by more than 1.8."""
    weights = np.float32([1, 1, -1, 1]) / 4

    def mechanism(key, rows):
        return add_laplace_noise(key, (np.nan_to_num(rows).clip(-1, 1) @ weights).sum(), 1.8)

    options = {"bounds": (-1, 1), "runs": 0, "workers": 0, "seconds": 600, "out": None}
    found = search(mechanism, np.zeros((3, 4)), epsilon=1, **options)
    assert found.violated
    assert abs(np.subtract(*np.clip(found.neighbours, -1, 1)).sum(0) @ weights) > 1.8
    assert search(mechanism, np.zeros((3, 4)), epsilon=1.12, **options).inside.verdict == "covered"


MINE = """
from dpjax import privacy

def total(key, rows):
    return privacy.noisy_sum(key, rows, bound=1.0, std={})
"""


@pytest.mark.slow
@pytest.mark.guards
def test_the_command_names_the_call(dpjax):
    Path("mine.py").write_text(MINE.format(STD / 1.002))
    np.save("rows.npy", np.float32([0.3, np.nan, 0.6]))
    words = ["audit", "mine:total", "--like", "rows.npy", "--epsilon", 1, "--delta", 1e-5]
    outcome = dpjax(*words, "--bounds", -1, 1, "--out", "here")
    assert outcome.status == 1
    assert "total (mine.py, line 5)" in outcome.out
    saved = json.loads(Path("here/audit.json").read_text())["audits"][0]
    assert saved["inside"]["share"] == pytest.approx(1.0022, abs=1e-4)
    with pytest.raises(SystemExit, match="1"):
        runpy.run_path(saved["script"])
    assert_refused(dpjax(*words, "--runs", 0, "--black-box"), "nothing would be tested")


def test_a_method_is_audited_at_the_users_sizes(dpjax):
    outcome = dpjax("audit", "attention.range_tree", "N=50", "cells=8", "--runs", 0)
    assert outcome.status == 0
    assert "It was audited at N=50, D=1, cells=8" in outcome.out
    for size, cause in (
        ("N=0", "N must be"),
        ("N=1,2", "one value"),
        ("N=1e12", "not fit in memory"),
    ):
        assert_refused(dpjax("audit", "attention.range_tree", size), cause)
