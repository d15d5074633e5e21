"""Each planted fault is caught, and the same mechanism without it passes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dpjax import privacy
from dpjax.audit import audit

BUDGET = {"epsilon": 1, "delta": 1e-5}
Z = privacy.gaussian_multiplier(**BUDGET)
ROWS = np.zeros(20, np.float32)
A, B = (np.r_[x, ROWS] for x in (-1.0, 1.0))


def noise(key, shape=()):
    return jax.random.normal(key, shape)


def total(rows):
    return jnp.clip(rows, -1, 1).sum()


def half_the_noise(key, rows, fault):
    return total(rows) + (1 if fault else 2) * Z * noise(key)


def no_clipping(key, rows, fault):
    return ((5 * rows).sum() if fault else total(5 * rows)) + 2 * Z * noise(key)


def reused_key(key, rows, fault):
    keys = [key, key] if fault else jax.random.split(key)
    sums = {"first": total(rows[:10]), "second": total(rows[10:])}
    return {name: x + 2 * Z * noise(k) for (name, x), k in zip(sums.items(), keys, strict=True)}


def scale_from_the_data(key, rows, fault):
    """The mean is the same on both neighbours, so only the spread tells."""
    bound = jnp.abs(rows + 2).max() if fault else 3
    return [total(rows**2) + 2 * Z * bound * noise(key)]


def one_output_without_noise(key, rows, fault):
    sums = jnp.zeros(30).at[17].set(1e-3 * total(rows))
    return sums + 2 * Z * noise(key, (30,)).at[17].mul(not fault)


def add_remove_sensitivity(key, rows, fault):
    return privacy.add_laplace_noise(key, total(rows), 1.0 if fault else 2.05)


def composition_forgotten(key, rows, fault):
    return total(rows) + 2 * Z * (1 if fault else 8**0.5) * noise(key, (8,))


@pytest.mark.slow
@pytest.mark.guards
@pytest.mark.parametrize("fault", [True, False])
@pytest.mark.parametrize(
    "mechanism",
    [
        half_the_noise,
        no_clipping,
        reused_key,
        scale_from_the_data,
        one_output_without_noise,
        add_remove_sensitivity,
        composition_forgotten,
    ],
)
def test_planted_fault(mechanism, fault):
    found = audit(
        lambda key, rows: mechanism(key, rows, fault),
        A,
        B,
        runs=200_000,
        from_inside=False,
        **BUDGET,
    )
    assert found.verdict == ("violated" if fault else "no violation found")
    assert not found.notes


def test_a_rare_exact_answer():
    def leaky(key, rows):
        chance, drawn = jax.random.uniform(key), jax.random.laplace(jax.random.fold_in(key, 1))
        return total(rows) + jnp.where(chance < 1e-3, 0, 4 * drawn)

    assert audit(leaky, A, B, **BUDGET).violated


def test_a_change_of_support_alone():
    def uniform(key, rows):
        return 100 * jax.random.uniform(key, (5,)) + jnp.eye(5)[3] * rows[0] / 4

    assert audit(uniform, A, B, runs=200_000, **BUDGET).violated
