"""`privacy.dpsgd`: who is sampled, what is learnt, and what it is said to cost."""

import os

import chex
import dp_accounting
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from flax import nnx

from dpjax import InputError, privacy, sweep
from dpjax.privacy import secure_keys, seeded_key

EXACT = {"clip": 100.0, "epsilon": np.inf, "delta": 1e-5}


def linear(w, record):
    """Its gradient is minus the record, so SGD at the rate batch_size adds the records up."""
    return -w @ record


def adder(size, batch_size, **settings):
    optimizer = optax.sgd(batch_size)
    return privacy.dpsgd(linear, np.zeros(size), optimizer, batch_size=batch_size, **settings)


@pytest.mark.parametrize(
    ("adjacency", "relation"), [("replace-one", "REPLACE_ONE"), ("add_remove", "ADD_OR_REMOVE_ONE")]
)
def test_epsilon_is_dp_accountings(adjacency, relation):
    train = adder(1, 512, N=16000, steps=600, clip=2, epsilon=1, delta=1e-5, adjacency=adjacency)
    step = dp_accounting.GaussianDpEvent(train.settings["noise_multiplier"])
    accountant = dp_accounting.pld.PLDAccountant(dp_accounting.NeighboringRelation[relation])
    accountant.compose(dp_accounting.PoissonSampledDpEvent(512 / 16000, step), 600)
    assert accountant.get_epsilon(1e-5) == pytest.approx(train.guarantee.epsilon, rel=2e-3)
    assert 0.995 < train.guarantee.epsilon <= 1


def test_each_record_is_sampled_independently():
    train = adder(12, 3, N=12, steps=1, **EXACT)
    keys = jax.random.split(seeded_key(0), 20000)
    taken = np.round(jax.vmap(lambda key: train(key, np.eye(12)).value)(keys))
    np.testing.assert_allclose(taken.mean(0), 0.25, atol=0.012)
    sizes = np.bincount(taken.sum(1).astype(int), minlength=13) / len(taken)
    np.testing.assert_allclose(sizes, scipy.stats.binom.pmf(range(13), 12, 0.25), atol=0.01)


@pytest.mark.parametrize("is_fresh", [False, True], ids=["seeded", "fresh"])
@pytest.mark.slow
@pytest.mark.guards
def test_every_step_has_new_noise_and_a_new_sample(is_fresh, strong_key):
    """The steps run past those that a fresh key draws ahead."""
    key = strong_key if is_fresh else lambda: seeded_key(0)
    train = adder(2000, 1000, N=2000, steps=70, clip=2, epsilon=1, delta=1e-5)
    release = train(key(), np.zeros((2000, 2000), np.float32))
    std = 2 * train.settings["noise_multiplier"] * 70**0.5
    assert np.std(release.value) == pytest.approx(std, rel=0.05)
    assert (release.noise, release.guarantee) == (
        "exact" if is_fresh else "seeded",
        train.guarantee,
    )

    counter = optax.chain(optax.sgd(1000))
    train = privacy.dpsgd(
        linear, np.zeros(2000), counter, N=2000, steps=70, batch_size=1000, **EXACT
    )
    times = np.round(train(key(), np.eye(2000, dtype=np.float32)).value)
    assert times.mean() == pytest.approx(35, abs=0.3)
    assert times.var() == pytest.approx(70 / 4, rel=0.1)


SMALL = {"N": 4, "steps": 70, "clip": 1, "delta": 1e-5}
ROWS = np.zeros((4, 3000), np.float32)


@pytest.mark.parametrize("epsilon", [50, 1e-3])
def test_noise_that_is_drawn_ahead_has_its_law_at_any_scale(epsilon, strong_key):
    train = adder(3000, 2, epsilon=epsilon, **SMALL)
    noise = train(strong_key(), ROWS).value / (train.settings["noise_multiplier"] * 70**0.5)
    assert scipy.stats.kstest(noise, "norm").pvalue > 1e-3


def test_a_fresh_key_compiles_no_call_to_the_host(strong_key, monkeypatch):
    """The compile cache keeps no program that has one."""
    train, calls, call = adder(3000, 2, epsilon=1, **SMALL), [], secure_keys._in_words

    def counted(*arguments, **static):
        calls.append(arguments[0].__name__)
        return call(*arguments, **static)

    monkeypatch.setattr(secure_keys, "_in_words", counted)
    eager = train(key := strong_key(), ROWS).value
    assert calls == []
    np.testing.assert_array_equal(jax.jit(train)(key, ROWS).value, eager)
    assert calls.count("_samples") == calls.count("_noise") == 2  # for 70 steps
    assert "_on_host" not in calls


def test_noise_that_is_drawn_ahead_serves_one_run(strong_key, monkeypatch):
    train, key, other = adder(3000, 2, epsilon=1, **SMALL), strong_key(), ROWS + 0.01
    monkeypatch.setattr(secure_keys, "_process_secret", str)  # of the process's id
    first = train(key, ROWS).value
    np.testing.assert_array_equal(train(key, ROWS).value, first)
    faster = privacy.dpsgd(linear, np.zeros(3000), optax.sgd(3), batch_size=2, epsilon=1, **SMALL)
    for again, data in [(train, other), (faster, ROWS)]:
        with pytest.raises(InputError, match="already noised"):
            again(key, data)
    assert np.isnan(jax.jit(train)(key, other).value).all()

    monkeypatch.setattr(secure_keys, "_claims", {})  # as in another process, or a fork
    monkeypatch.setattr(os, "getpid", lambda: 0)
    assert abs(np.corrcoef(train(key, other).value, first)[0, 1]) < 0.07


def test_vmap_trains_with_each_fresh_key_as_it_would_alone(strong_key, tmp_path):
    train, keys = adder(3000, 2, epsilon=1, **SMALL), jax.random.split(strong_key(), 2)
    together = jax.vmap(lambda key: train(key, ROWS))(keys)
    np.testing.assert_array_equal(together.value[1], train(keys[1], ROWS).value)
    with pytest.raises(InputError, match="several draws"):
        privacy.save(tmp_path / "both", together)


def test_a_release_that_several_devices_made_can_start_or_guide_another_run(strong_key):
    data, settings = np.eye(2000, dtype=np.float32), {"N": 2000, "steps": 1, **EXACT}
    first = adder(2000, 2000, **settings)(seeded_key(0), data).value

    def loss(w, record):
        return -jnp.sum(w * w * first * record)

    train = privacy.dpsgd(loss, first, optax.sgd(2000), batch_size=2000, **settings)
    np.testing.assert_allclose(train(strong_key(), data).value, 3, rtol=1e-3)


class Classifier(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.hidden, self.out = nnx.Linear(4, 16, rngs=rngs), nnx.Linear(16, 3, rngs=rngs)
        self.drop = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return self.out(self.drop(nnx.relu(self.hidden(x))))


def cross_entropy(model, record):
    return optax.softmax_cross_entropy_with_integer_labels(model(record[0]), record[1])


def test_a_flax_classifier_learns_and_comes_back_from_its_file(strong_key, tmp_path):
    x = np.random.default_rng(0).normal(size=(2000, 4))
    model, y = Classifier(), x[:, :3].argmax(1)
    before = np.array(model.hidden.kernel[...])
    settings = {"N": 2000, "steps": 60, "batch_size": 200, "clip": 1, "epsilon": 2, "delta": 1e-5}
    release = privacy.dpsgd(cross_entropy, model, optax.adam(0.03), **settings)(
        strong_key(), (x, y)
    )
    release.value.eval()
    assert np.mean(release.value(x).argmax(1) == y) > 0.85
    assert release.noise == "exact"
    privacy.save(tmp_path / "model", release)
    loaded = privacy.load(tmp_path / "model", like=model)
    loaded.value.eval()
    np.testing.assert_array_equal(loaded.value(x), release.value(x))
    assert (loaded.guarantee, loaded.noise) == (release.guarantee, "exact")
    np.testing.assert_array_equal(model.hidden.kernel[...], before)
    with pytest.raises(InputError, match=r"'bias' is missing in the file, and \(3,\) there"):
        privacy.load(tmp_path / "model", like=model.out)


@pytest.mark.parametrize(
    "value",
    [np.float32([1, 2]), {"a": [jnp.ones(2, jnp.bfloat16), jnp.eye(2)], "b": (jnp.array(3),)}],
    ids=["one array", "a pytree"],
)
def test_any_pytree_comes_back_from_its_file(value, tmp_path):
    guarantee = privacy.Guarantee(1, 1e-5, "record")
    privacy.save(tmp_path / "own", privacy.OwnRelease(value, guarantee=guarantee))
    loaded = privacy.load(tmp_path / "own", like=jax.tree.map(np.zeros_like, value))
    chex.assert_trees_all_equal(loaded.value, value)
    chex.assert_trees_all_equal_dtypes(loaded.value, value)
    assert loaded.guarantee == guarantee
    with pytest.raises(InputError, match="of another build"):
        privacy.load(tmp_path / "own", like=jax.tree.map(lambda x: x[None], value))


def test_only_the_chosen_variables_train_and_each_record_has_its_own_dropout():
    class Masked(nnx.Module):
        def __init__(self):
            self.w, self.scale = nnx.LoRAParam(jnp.zeros(200)), nnx.Param(jnp.ones(()))
            self.drop = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def loss(model, record):
        return -model.scale[...] * model.w[...] @ model.drop(record)

    settings = {"N": 20, "steps": 5, "batch_size": 20, "wrt": nnx.LoRAParam, **EXACT}
    train = privacy.dpsgd(loss, Masked(), optax.sgd(10), **settings)
    trained = train(seeded_key(0), np.ones((20, 200))).value
    assert trained.scale[...] == 1
    assert np.mean(trained.w[...]) == pytest.approx(50, rel=0.03)
    assert np.var(trained.w[...]) == pytest.approx(25, rel=0.3)  # of 100 independent coins


def test_add_remove_takes_any_number_of_records_and_does_not_show_it(strong_key):
    train = adder(2, 5, N=10, steps=2, clip=1, epsilon=1, delta=1e-5, adjacency="add_remove")
    for rows in (0, 30):
        assert train(strong_key(), np.ones((rows, 2))).noise == "exact"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"loss": lambda w, x: w * x},
            r"one real number for a record, got float32 with shape \(2,",
        ),
        ({"loss": lambda w, x: (w @ x, w)}, "one number for a record, got tuple"),
        ({"params": {"n": np.zeros(2, int)}}, "must be real, but n is int32"),
        ({"params": {}}, "no parameter to train"),
        ({"optimizer": optax.adam}, "optimizer must be one like"),
        ({"optimizer": optax.lbfgs()}, "needs gradients alone"),
        ({"wrt": nnx.Param}, "wrt is for a Flax NNX model"),
        ({"batch_size": 5}, "batch_size may be up to 4"),
        ({"clip": np.nan}, "clip must be above 0"),
        ({"epsilon": 1e-9, "delta": 1e-9}, "epsilon=1e-09 is too small"),
        ({"adjacency": "add"}, "unknown adjacency"),
        ({"data": np.ones((5, 2))}, "has 5 records, but the training was planned for N=4"),
        ({"data": (np.ones((4, 2)), np.ones(3))}, "one row for each record"),
        ({"data": list(np.ones((4, 4)))}, "could hold records or their parts"),
        ({"data": np.array(["a"] * 4)}, "array of numbers"),
    ],
)
def test_bad_input_is_named(change, message):
    given = {"loss": linear, "params": np.zeros(2), "optimizer": optax.sgd(1), **EXACT}
    given |= {"N": 4, "steps": 1, "batch_size": 4, "data": np.ones((4, 2))} | change
    data = given.pop("data")
    with pytest.raises(InputError, match=message):
        privacy.dpsgd(**given)(seeded_key(0), data)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.slow
@pytest.mark.guards
def test_a_returned_releases_guarantee_reaches_the_sweeps_rows(jit, tmp_path):
    def trained(key, epsilon=1.0):
        settings = {"N": 4, "steps": 2, "batch_size": 4, "clip": 1, "delta": 1e-5}
        train = privacy.dpsgd(linear, np.zeros(2), optax.sgd(1), epsilon=epsilon, **settings)
        release = train(key, np.ones((4, 2)))
        return {"size": jnp.linalg.norm(release.value), "model": release}

    results = sweep.run(trained, epsilon=[0.5, np.inf], trials=2, jit=jit, out=tmp_path)
    points = results.points.sort_values("epsilon")
    assert points.guarantee.tolist() == ["per record", "not private"]
    np.testing.assert_allclose(points.epsilon_certified, [0.5, np.nan], rtol=1e-5)
