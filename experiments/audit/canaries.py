"""Audits of one training run, with a thousand canaries (arXiv 2305.08846)."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from dpjax import attention, audit, noisyhead, sweep
from dpjax.errors import count, positive
from dpjax.privacy import Family, Mechanism
from dpjax.privacy.sampling import ADD_REMOVE
from dpjax.privacy.secure_keys import numpy_generator


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(sweep.Config):
    method: str
    D: int
    options: str | None = None
    epsilon: float = 4.0
    delta: float = 1e-5
    canaries: int = 1000
    overspend: float = 1.0  # the method runs at this many times the promised ε, as a control


class Planted(NamedTuple):
    """The canaries, a decoy to replace each, and a function from a release to their scores."""

    canaries: Any
    decoys: Any
    score: Callable[[Any], Any]


def directions(rng: np.random.Generator, config: Config) -> np.ndarray:
    """Draw a unit vector for each canary."""
    drawn = rng.normal(size=(config.canaries, config.D)).astype(np.float32)
    return drawn / np.linalg.norm(drawn, axis=1, keepdims=True)


def canary_experiment(
    config: type[Config],
    family: Family,
    problem: Callable[[Any, float], Any],
    plant: Callable[[np.random.Generator, Any], Planted],
) -> sweep.Experiment:
    """Return an experiment in which each trial is one run, and a whole audit.

    `problem` takes the config and the ε to spend, and `plant` draws the canaries.
    """

    def built(config: Config) -> Mechanism:
        count("canaries", config.canaries, least=2)
        spent = config.epsilon * positive("overspend", config.overspend)
        return sweep.mechanism_for(family, config, problem(config, spent))

    def trial(key: jax.Array, _: None, config: Config) -> dict[str, float]:
        rng, mechanism = numpy_generator(key), built(config)
        canaries, decoys, score = plant(rng, config)
        is_added = mechanism.guarantee and mechanism.guarantee.adjacency == ADD_REMOVE
        found = audit.audit_canaries(
            mechanism,
            canaries,
            score,
            decoys=None if is_added else decoys,
            epsilon=config.epsilon,
            delta=config.delta,
            seed=int(rng.integers(2**63)),
        )
        return {"lower_bound": found.lower_bound, "violated": found.violated}

    return sweep.Experiment(
        config=config,
        family=family,
        prepare=lambda config: sweep.Setup(config, built(config).guarantee),
        trial=trial,
        metrics=("lower_bound", "violated"),
        jit=False,
    )


# One training run on prompts, audited with canaries. A canary has one example and a query in random
# directions, and a target so large that its gradient is always clipped. Its decoy has the opposite
# target, and its score is the model's answer.


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptsConfig(Config):
    method: str = "dpsgd"
    D: int = 32


def prompts_problem(config: PromptsConfig, epsilon: float) -> noisyhead.Problem:
    """Return the problem of one prompt for each canary."""
    count("D", config.D, least=2)
    return noisyhead.Problem(
        N=config.canaries, L=1, D=config.D, epsilon=epsilon, delta=config.delta
    )


def plant_prompts(rng: np.random.Generator, config: PromptsConfig) -> Planted:
    """Draw the canary prompts and their decoys."""
    x, query = directions(rng, config), directions(rng, config)
    # At right angles, a canary is blind to a head's gain, which all the others would set.
    query -= np.sum(query * x, 1, keepdims=True) * x
    query /= np.linalg.norm(query, axis=1, keepdims=True)
    ones = np.ones(len(x), np.float32)
    canaries, decoys = (
        noisyhead.Prompts(x[:, None], ones[:, None], query, target * ones) for target in (1e3, -1e3)
    )
    return Planted(canaries, decoys, lambda model: noisyhead.predict(model, canaries))


prompts = canary_experiment(PromptsConfig, noisyhead.FAMILY, prompts_problem, plant_prompts)


# One fit of slots, audited with canaries. A canary is a random key with one of two labels, and its
# decoy has the other. Its score is the weight that attention gives its own label.


@dataclasses.dataclass(frozen=True, kw_only=True)
class SlotsConfig(Config):
    method: str = "slots"
    D: int = 2048


def slots_problem(config: SlotsConfig, epsilon: float) -> attention.Problem:
    """Return the problem of unit keys with two labels."""
    budget = {"epsilon": epsilon, "delta": config.delta}
    return attention.Problem(D=config.D, Dv=2, keys=1.0, values=1.0, labels=True, **budget)  # type: ignore[arg-type]


def plant_slots(rng: np.random.Generator, config: SlotsConfig) -> Planted:
    """Draw the labelled canary keys and their decoys."""
    K = directions(rng, config)
    V = np.eye(2, dtype=np.float32)[rng.integers(2, size=len(K))]
    return Planted((K, V), (K, 1 - V), lambda release: (release.attend(K) * V).sum(1))


slots = canary_experiment(SlotsConfig, attention.FAMILY, slots_problem, plant_slots)
