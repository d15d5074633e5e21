"""Every method of ours conforms, and the check catches methods that do not."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dpjax import attention, memory, noisyhead, privacy, text
from dpjax.audit import check_method
from dpjax.audit.methods import audit_pairs, bad_records, hardest
from dpjax.experiments import audits

NOISELESS = {f"noisyhead.{name}" for name in ("ridge", "least_squares", "zero")}
NOISELESS |= {"memory.clean"}
NOT_PRIVATE = NOISELESS | {"attention.published", "memory.naive"}


def test_every_method_is_listed():
    for family in (noisyhead, attention, memory, text):
        assert {f"{family.FAMILY.name}.{method}" for method in family.FAMILY.methods} <= set(
            audits.NAMES
        )


# Their noise is scaled by a smooth sensitivity, or is a choice of token.
NOT_FROM_INSIDE = {
    "memory.brace",
    "memory.published",
    "generation.dp_rag",
    "generation.invisible_ink",
    "text.exponential",
    "text.laplace",
    "text.truncated",
}


@pytest.mark.slow
@pytest.mark.guards
@pytest.mark.parametrize("name", sorted(set(audits.NAMES) - NOT_PRIVATE))
def test_the_noise_covers_the_guarantee(name):
    """The pairs that share the first one's compiled code, and records that are NaN or huge."""
    family, _, method = name.partition(".")
    cases = hardest(audits.FAMILIES[family], method, 1, 1e-5)
    first = next(iter(cases.values()))
    alike = {name: case for name, case in cases.items() if case.setting == first.setting}
    found = audit_pairs(alike | dict(bad_records(first)), epsilon=1, delta=1e-5, runs=0)
    worst = next(iter(found.values())).inside
    if name in NOT_FROM_INSIDE:
        assert (worst.verdict, "raised" in worst.finding) == (
            "left to the statistical audit",
            False,
        )
        return
    assert worst.verdict == "covered", worst
    assert worst.share > 0.1, "the neighbours are too easy to test the noise"


@pytest.mark.slow
@pytest.mark.parametrize("name", audits.NAMES)
def test_conformance(name):
    family, method = audits.FAMILIES[name.partition(".")[0]], name.partition(".")[2]
    runs = 2**14 if name in NOT_FROM_INSIDE else 2**12  # the rest have a sharper test above
    runs = 2**17 if name == "memory.published" else runs  # it promises only ε=7
    assert bool(check_method(method, family, runs=runs)) == (name not in NOT_PRIVATE)

    mechanism, a, *_ = next(iter(hardest(family, method, 1, 1e-5).values()))
    batch = jax.vmap(mechanism, (0, None))(jax.random.split(privacy.seeded_key(0), 8), a)
    assert all((leaf == leaf[0]).all() for leaf in jax.tree.leaves(batch)) == (name in NOISELESS)
    assert getattr(batch, "guarantee", mechanism.guarantee) == mechanism.guarantee


@pytest.mark.slow
@pytest.mark.guards
def test_it_catches_ratio_with_a_little_less_noise():
    def lessened(problem):
        built = memory.FAMILY.methods["ratio"](problem)
        (plan,) = built.kernel.args
        plan = dataclasses.replace(plan, noise=plan.noise / 1.002)
        return dataclasses.replace(built, kernel=jax.tree_util.Partial(built.kernel.func, plan))

    with pytest.raises(AssertionError, match="across a full gate', violated"):
        check_method(lessened, memory.FAMILY, runs=0)


def summing(clip=privacy.clip_value, noise=privacy.add_gaussian_noise):
    def method(problem):
        std, guarantee = privacy.calibrate(2.001, problem.epsilon, problem.delta, unit=problem.unit)
        return privacy.Mechanism(
            lambda key, data: noise(key, clip(data[1], 1).sum(0), std), guarantee
        )

    return method


def twice(key, total, std):
    return total + std * (jax.random.normal(key, total.shape) + jax.random.normal(key, total.shape))


@pytest.mark.slow
@pytest.mark.guards
@pytest.mark.parametrize(
    ("method", "fault"),
    [
        (
            summing(clip=lambda x, bound: jnp.clip(x, -bound, bound)),
            "NaN in data.* makes the release NaN",
        ),
        (
            summing(clip=lambda x, bound: jnp.nan_to_num(jnp.clip(x, -1, 1), nan=99)),
            "NaN in data.* shows",
        ),
        (summing(clip=lambda x, bound: np.clip(np.asarray(x), -1, 1)), "fails under jit"),
        (summing(noise=twice), "uses a key twice"),
        (
            summing(noise=lambda key, total, std: total + np.random.default_rng().normal()),
            "one key gives two",
        ),
        (summing(noise=lambda key, total, std: total), "every key gives the same"),
        (
            summing(noise=lambda key, x, std: privacy.add_gaussian_noise(key, x, std / 2)),
            "violated",
        ),
    ],
)
def test_it_names_what_is_wrong(method, fault):
    with pytest.raises(AssertionError, match=fault):
        check_method(method, attention.FAMILY, runs=2**15)


@pytest.mark.slow
def test_a_sound_method_passes_on_the_neighbours_that_it_brings():
    method = summing()
    assert len(check_method(method, attention.FAMILY, runs=2**15)) == 3
    pair = attention.FAMILY.neighbours(1, 1e-3)["opposite values"]
    method.neighbours = lambda epsilon, delta: {"mine": pair}
    assert list(check_method(method, attention.FAMILY, runs=2**12)) == ["mine"]
