"""A release has no guarantee when vmap gives several data sets the same noise."""

import jax
import jax.numpy as jnp
import pytest

from dpjax import privacy

GUARANTEE = privacy.Guarantee(1.0, 1e-5, "row")
NOISY = privacy.Mechanism(
    lambda key, x: privacy.OwnRelease(privacy.add_gaussian_noise(key, x, 1.0)), GUARANTEE
)
EACH_DATA, EACH_KEY = (None, 0), (0, None)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
@pytest.mark.parametrize(
    ("axes", "is_private"),
    [
        ([], True),
        ([(0, 0)], True),
        ([EACH_KEY], True),
        ([EACH_DATA], False),
        ([EACH_KEY, (0, 0)], True),
        ([EACH_KEY, EACH_DATA], False),
        ([EACH_DATA, EACH_KEY], False),
        ([(0, 0), EACH_DATA], False),
    ],
)
@pytest.mark.slow
@pytest.mark.guards
def test_a_key_that_data_sets_share_gives_no_guarantee(wrap, axes, is_private):
    call = NOISY.__call__
    for in_axes in axes:  # from the inside out
        call = jax.vmap(call, in_axes)
    key_shape, data_shape = ([2 for pair in axes if pair[i] == 0] for i in (0, 1))
    keys = jax.random.split(privacy.seeded_key(0), tuple(key_shape))
    assert wrap(call)(keys, jnp.ones(data_shape)).guarantee == (GUARANTEE if is_private else None)


def test_a_shared_key_is_seen_through_a_gradient():
    def value(x):
        release = NOISY(privacy.seeded_key(0), x)
        return release.value, release

    assert jax.vmap(jax.grad(value, has_aux=True))(jnp.ones(2))[1].guarantee is None
