"""`privacy.dpsgd`: who is sampled, what is learnt, and what it is said to cost."""

import dp_accounting
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from flax import nnx

from dpjax import InputError, privacy, sweep
from dpjax.privacy import seeded_key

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


class Classifier(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.hidden, self.out = nnx.Linear(4, 16, rngs=rngs), nnx.Linear(16, 3, rngs=rngs)
        self.drop = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return self.out(self.drop(nnx.relu(self.hidden(x))))


def cross_entropy(model, record):
    return optax.softmax_cross_entropy_with_integer_labels(model(record[0]), record[1])


def test_a_flax_classifier_learns_and_the_given_model_stays_as_it_was(strong_key):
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
    np.testing.assert_array_equal(model.hidden.kernel[...], before)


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
