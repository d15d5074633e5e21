"""The methods `slots` and `centroids`."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import labelled_keys

from dpjax import InputError, attention, privacy
from dpjax.attention import blocks, slot_fits
from dpjax.attention.labels import release_label_set
from dpjax.attention.layer import PrivateCrossAttention
from dpjax.privacy import noise_ahead
from dpjax.pytrees import Static

KEY, BUDGET = privacy.seeded_key(0), {"epsilon": 4, "delta": 1e-5}
NAMES = list("abcdef")
K, Y, Q, TRUTH = labelled_keys(1500, 24, 6)
LABELS = np.array(NAMES)[Y]


def fit(key=KEY, K=K, V=LABELS, **options):
    return attention.release(key, K, V, **BUDGET | {"labels": NAMES} | options)


def accuracy(release):
    return np.mean(attention.attend(release, Q).argmax(1) == TRUTH)


@pytest.mark.slow
@pytest.mark.guards
def test_slots_beat_centroids_and_work_in_plain_attention(tmp_path):
    release = fit(privacy.seeded_key(1))
    assert accuracy(release) > accuracy(fit(method="centroids")) + 0.03 > 0.6
    V = jnp.pad(release.V, ((0, 0), (0, 24 - 6)))
    plain = jax.nn.dot_product_attention(
        Q[:, None], release.K[:, None], V[:, None], scale=release.scale
    )
    np.testing.assert_allclose(plain[:, 0, :6], attention.attend(release, Q), atol=1e-5)
    with pytest.warns(UserWarning, match="seeded"):
        attention.save(tmp_path / "a", release)
    with pytest.warns(UserWarning, match="seeded"):
        back = attention.load(tmp_path / "a")
    assert (back.labels, back.guarantee) == (tuple(NAMES), None)
    np.testing.assert_array_equal(attention.attend(back, Q), attention.attend(release, Q))


def test_centroids_without_noise_are_the_class_means():
    keys = np.concatenate([K, -K])  # centred already
    labels = np.concatenate([Y, Y + 6])
    found = fit(K=keys, V=labels, labels=range(12), method="centroids", epsilon=math.inf).K
    means = np.array([keys[labels == j].mean(0) for j in range(12)])
    unit = [x / np.linalg.norm(x, axis=1, keepdims=True) for x in (found, means)]
    np.testing.assert_allclose(*unit, atol=2e-3)


def test_the_order_of_the_rows_changes_no_bit():
    order = np.random.default_rng(0).permutation(len(K))
    np.testing.assert_array_equal(fit().K, fit(K=K[order], V=LABELS[order]).K)


@pytest.mark.slow
@pytest.mark.parametrize("labels", [True, False])
def test_add_remove_shows_nothing_of_the_number_of_rows(labels):
    """A row that adds nothing, put first, moves every other row to another place in its block."""
    V = np.eye(6)[Y] if labels else K[:, :2]
    options = {"labels": NAMES if labels else None, "method": "slots", "adjacency": "add_remove"}
    mask, more = np.arange(len(K) + 1) > 0, (np.concatenate([x[:1], x]) for x in (K, V))
    longer, plain = fit(KEY, *more, mask=mask, **options), fit(V=V, **options)
    assert longer.spec == plain.spec
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(longer), jax.tree.leaves(plain))


@pytest.mark.parametrize("pass_size", [None, 2048, 16384])
def test_sums_are_exact_and_each_term_is_bounded(monkeypatch, pass_size):
    """With a `pass_size`, by the route that an accelerator takes."""
    if pass_size:
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    rng = np.random.default_rng(0)
    left, right = rng.uniform(0, 0.5, (2, 9000, 3)).astype("f") + np.float32([0.4, 0, 0])
    left[:3], right[3:6] = [[np.nan], [np.inf], [1e30]], [[np.nan], [-np.inf], [7]]
    a, b = (
        np.int64(blocks.to_whole(x, r))
        for x, r in ((left, blocks.LEFT_RADIUS), (right, blocks.RIGHT_RADIUS))
    )
    assert (np.square(a).sum(1) <= 255**2).all()
    assert (np.square(b).sum(1) <= 127**2).all()
    found = jax.jit(
        lambda *rows: blocks.noisy_sum(blocks.Noise(KEY), lambda x: x, rows, 0, pass_size or 512)
    )(left, right)
    np.testing.assert_allclose(found, a.T @ b / (255 * 127), rtol=2e-7)


@pytest.mark.parametrize(("method", "labels"), [("slots", 1), ("slots", 0), ("centroids", 1)])
@pytest.mark.parametrize("D", [3, 65])
@pytest.mark.slow
@pytest.mark.guards
def test_the_steps_together_spend_the_budget_and_no_more(monkeypatch, method, labels, D):
    """Every noisy sum has a sensitivity of 2, and μ² adds up over them."""
    spent = []

    def record(key, total, std):
        jax.debug.callback(lambda x: spent.append((2 * 255 * 127 / float(x)) ** 2), std)
        return total[0] + total[1]

    monkeypatch.setattr(noise_ahead, "with_gaussian_noise", record)
    options = {"steps": 3} if method == "slots" else {}
    built = attention.mechanism(method, D=D, Dv=2, labels=bool(labels), **options, **BUDGET)
    build, *settings = built.kernel.func.__wrapped__, *built.kernel.args
    jax.block_until_ready(jax.jit(lambda *x: build(*x))(*settings, KEY, (np.eye(2, D), np.eye(2))))
    jax.effects_barrier()
    assert built.guarantee.mu**2 * 0.9999 < sum(spent) <= built.guarantee.mu**2


def test_noise_that_is_drawn_ahead_is_new_at_each_step_and_serves_one_fit(strong_key):
    @jax.jit
    def fitted(key, pull):
        def residual(W, block, done):
            return jnp.full((1, 20), pull)

        rows = slot_fits.Rows(jnp.ones((1, 100), jnp.int8), None, None, jnp.ones((1, 1)), Static(1))
        return slot_fits.descend(key, residual, (20, 100), rows, 3.0, 130, 1.0, 1.0, 1.0)

    # With no gradient the weights are the mean of 130 draws, each of 3·√130. That takes 3 rounds.
    weights = fitted(key := strong_key(), 0.0)
    assert weights.std() == pytest.approx(3, rel=0.05)
    np.testing.assert_array_equal(fitted(key, 0.0), weights)
    assert np.isnan(fitted(key, 0.1)).all()


def test_noise_too_wide_to_draw_is_refused():
    with pytest.raises(InputError, match="too small"):
        fit(epsilon=1e-8, delta=1e-14)


def test_add_remove_halves_the_noise():
    sizes = {"D": 4, "Dv": 2, "labels": True, **BUDGET}
    a, b = (attention.mechanism(adjacency=x, **sizes) for x in ("replace-one", "add_remove"))
    assert a.settings["noise_std"] == pytest.approx(2 * b.settings["noise_std"])
    assert b.guarantee.adjacency == "add_remove"


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "most"), [("smooth", 0.1), ("modes", 0.1), ("unrelated", 1.03)])
def test_other_values_against_their_mean(kind, most):
    rng = np.random.default_rng(0)
    mode, X = rng.integers(30, size=22000), rng.normal(size=(22000, 12))
    X = rng.normal(size=(30, 12))[mode] + 0.15 * X if kind == "modes" else X
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    V = {
        "smooth": np.tanh(X @ rng.normal(size=(12, 3))),
        "modes": rng.uniform(-1, 1, (30, 3))[mode],
        "unrelated": rng.uniform(-1, 1, (22000, 3)),
    }[kind]
    release = fit(K=X[2000:], V=V[2000:], labels=None, method="slots", keys=1.0)
    assert np.mean((attention.attend(release, X[:2000]) - V[:2000]) ** 2) < most * V.var(0).mean()


def test_slots_serve_where_the_sketch_cannot_unless_it_was_named(caplog):
    wide = {"D": 384, "Dv": 2, "keys": 1.0, "scale": 30, **BUDGET}
    assert "steps" in attention.mechanism(**wide).settings
    assert "the sketch cannot serve" in caplog.text
    assert "degree" in attention.mechanism(**wide | {"D": 2, "scale": 1}).settings
    with pytest.raises(InputError, match="slots or per_query"):
        attention.mechanism("sketch", **wide)


def test_no_option_chooses_the_method():
    with pytest.raises(InputError, match=r"slots has no option degree; .*: sketch"):
        attention.mechanism(D=384, Dv=2, keys=1.0, scale=30, degree=3, **BUDGET)
    with pytest.raises(InputError, match=r"sketch has no option adjacency; .*: slots"):
        attention.mechanism(D=2, Dv=2, adjacency="add_remove", **BUDGET)


@pytest.mark.slow
def test_in_place_of_the_sketch_they_follow_a_soft_scale():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20000, 128)) / 128**0.5
    V, options = np.tanh(6 * X[:, :2]), {"keys": 1.2, "scale": 3.0, "labels": None}
    exact = jax.nn.softmax(3 * X[:300] @ X.T) @ V
    error = np.mean((attention.attend(fit(K=X, V=V, **options), X[:300]) - exact) ** 2)
    assert error < 0.1 * np.mean((V.mean(0) - exact) ** 2)


@pytest.mark.slow
def test_the_flax_layer_reads_slots_as_flax_would():
    norms = {"key_norm": 9, "value_norm": 9, "query_norm": 9}
    layer = PrivateCrossAttention(2, 8, **norms, rngs=nnx.Rngs(0))
    context = np.random.default_rng(0).normal(size=(2, 3000, 8)).astype("f")
    release = layer.release(KEY, context, **BUDGET)
    assert release.K.shape == release.V.shape == (2, 128, 2, 4)
    heads = nnx.dot_product_attention(layer.query(context[:, :5]), release.K, release.V)
    np.testing.assert_allclose(layer(context[:, :5], release), layer.out(heads), atol=1e-4)


def test_labels_outside_the_set_are_not_used_and_case_does_not_count(caplog):
    given = np.where(Y == 0, "other", np.char.upper(LABELS))
    masked = fit(V=np.eye(6)[Y] * (Y != 0)[:, None])
    np.testing.assert_array_equal(fit(V=given).K, masked.K)
    assert f"{(Y == 0).sum()} of 1,500 rows are not used" in caplog.text


def test_a_private_set_has_the_common_labels_and_one_guarantee():
    release = fit(V=["secret", *LABELS[1:]], labels="private")
    assert release.labels == tuple(NAMES)
    assert accuracy(release) > 0.6
    assert 3.999 < release.guarantee.epsilon <= 4
    assert release.guarantee.delta == 1e-5


@pytest.mark.slow
def test_a_label_that_one_row_has_is_shown_as_rarely_as_promised():
    asked, cells = privacy.Guarantee(1, 0.1, "row"), [f"label {i}" for i in range(20_000)]
    assert len(release_label_set(KEY, cells, asked, 1)[0]) / len(cells) == pytest.approx(
        0.05, abs=0.004
    )


def test_noise_that_will_swamp_is_foretold(caplog):
    fit()
    assert "swamp" not in caplog.text
    assert accuracy(fit(epsilon=0.02)) < 0.4
    assert "swamp" in caplog.text
    assert "adjacency=add_remove" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": ["a", "A "]}, "twice"),
        ({"labels": "abc"}, "list of labels"),
        ({"labels": ["a"]}, "at least two"),
        ({"values": 2.0}, "no bound"),
        ({"V": np.eye(5)[Y % 5]}, "one-hot rows of 6"),
        ({"V": K, "labels": None, "method": "centroids"}, "is for labels"),
        ({"adjacency": "add"}, "add_remove"),
        ({"steps": 0}, "steps"),
        ({"labels": "private", "epsilon": math.inf}, "finite"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(InputError, match=message):
        fit(**options)
