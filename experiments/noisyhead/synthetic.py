"""NoisyHead on synthetic prompts: the paper's four experiments, utility and depth."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from dpjax import noisyhead, sweep
from dpjax.errors import InputError, count, positive
from dpjax.experiments.common import Kernel
from dpjax.experiments.noisyhead import common
from dpjax.limits import check_limit
from dpjax.noisyhead import Features, Prompts
from dpjax.noisyhead.baselines import solve_ridge
from dpjax.noisyhead.family import predict_without_targets
from dpjax.noisyhead.gradient_descent import paper_label_bound
from dpjax.noisyhead.prompts import apply_head, featurize, featurize_keeping
from dpjax.noisyhead.synthetic import draw_tasks, find_distribution, sample_clipped, sample_prompts
from dpjax.privacy.family import options_of
from dpjax.sweep.experiment import own_options

TEST_PROMPTS = 500
_PAPERS_TASKS = "isotropic"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tasks:
    """The keys that say what the prompts are drawn from."""

    tau: float = 0.0  # the labels' noise
    context_bound: float | None = None  # where `published` clips the examples' labels
    tasks: str = _PAPERS_TASKS
    test_tasks: str | None = None  # by default as in training
    test_L: int | None = None
    reference_lam: float | None = None  # of the ridge fit that excess_risk is measured from
    reads: str | None = None


DATA_KEYS = ("N", "L", "D", *(field.name for field in dataclasses.fields(Tasks)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(Tasks, common.Config):
    N: int = 1000


C = TypeVar("C", bound=Config)


class Data(NamedTuple):
    """Training and test prompts, and the ridge head that excess risk is measured from."""

    train: Features  # with `clipped`
    test: Features
    reference: jax.Array  # ridge on `train`


def setup(config: Config, shared: Mapping[str, Any], paper: Mapping[str, Any]) -> sweep.Setup:
    """Set up a point, with defaults: `shared` for every method, and `paper` for `published`."""
    if not 0 <= config.tau < math.inf:
        raise InputError(f"tau must be at least 0 and finite, got {config.tau}")
    given = {key: value for key, value in vars(config).items() if value is not None}
    values = {"L": math.isqrt(config.N), **shared} | given
    shape = {key: values[key] for key in ("N", "L", "D")}
    lam = positive("reference_lam", values.setdefault("reference_lam", values.get("lam")))
    defaults = {"published": paper, "ridge": {"lam": lam}}.get(config.method, {})
    if "lam" in values:
        defaults = {**defaults, "lam": values["lam"]}
    problem = noisyhead.Problem(**shape, epsilon=config.epsilon, delta=config.delta)
    made = common.setup(config, problem, defaults=defaults)
    for name in (config.tasks, config.test_tasks or config.tasks):
        find_distribution(name)
    count("test_L", shape["L"] if config.test_L is None else config.test_L)
    bound = config.label_bound or paper_label_bound(shape["N"], shape["L"])
    if not values.setdefault("context_bound", bound) > 0:
        raise InputError(f"context_bound must be above 0, got {config.context_bound}")
    return dataclasses.replace(made, derived={**made.derived, **values})


def with_clipped_residuals(config: C) -> C:
    """Return the point with `noisyhead` clipping residuals at C/2, unless a clip was chosen.

    Its default clips most gradients. This clips few, and so solves the paper's ridge objective.
    """
    options = vars(config) | own_options(config)
    if config.method != "noisyhead" or options["residual_bound"] or options["gradient_bound"]:
        return config
    return dataclasses.replace(config, residual_bound=float(options["label_bound"] or 3) / 2)


def run_by(method: str, config: C) -> C:
    """Return the point with another of our methods, and with the options that it also has."""
    options = {}
    if config.method in noisyhead.FAMILY.methods:  # a user's option may only share a name
        known = options_of(noisyhead.FAMILY.method(method))
        options = {name: value for name, value in own_options(config).items() if name in known}
    return dataclasses.replace(config, method=method, options=json.dumps(options))


def data(key: jax.Array, config: Config, tests: int = TEST_PROMPTS) -> Data:
    """Draw training and test prompts, which are the same for every method."""
    N, L, test_key = config.N, count("L", config.L), jax.random.fold_in(key, 1)
    both = _draw(config.tasks, key, N + tests, L, config)
    train, test = both.take(slice(N)), both.take(slice(N, None))
    test_tasks, test_L = config.test_tasks or config.tasks, config.test_L or L
    if test_tasks != config.tasks or test_L != L:
        test = _draw(test_tasks, test_key, tests, test_L, config)
    test = dataclasses.replace(test, clipped=None)
    return Data(train, test, solve_ridge(train, positive("reference_lam", config.reference_lam)))


def prompts_of(tasks: str, key: jax.Array, N: int, L: int, D: int, tau: float) -> Prompts:
    """Draw N whole prompts from the named distribution."""
    if tasks == _PAPERS_TASKS:
        return sample_prompts(key, N, L, D, tau)
    return draw_tasks(tasks, key, N, L, D, tau)


def _draw(tasks: str, key: jax.Array, N: int, L: int, config: Config) -> Features:
    """Draw N prompts, and return as much of them as the method reads."""
    sizes, bound = (N, L, count("D", config.D), config.tau), config.context_bound
    if tasks == _PAPERS_TASKS and not config.reads:
        raw, clipped = sample_clipped(key, *sizes, (math.inf, bound))
        return dataclasses.replace(raw, clipped=clipped.context)
    prompts = prompts_of(tasks, key, *sizes)
    return dataclasses.replace(
        featurize_keeping(prompts, config.reads), clipped=featurize(prompts, bound).context
    )


def risk_of(predicted: jax.Array, target: jax.Array) -> jax.Array:
    """Return the mean squared error. Mere rounding counts as 0, to spare logarithmic axes."""
    risk = jnp.mean((predicted - target) ** 2)
    return jnp.where(risk < 1e-8 * jnp.mean(target**2), 0, risk)


def over_zero(test_risk: jax.Array, data: Data) -> jax.Array:
    """Return a test risk divided by that of predicting zero."""
    return test_risk / jnp.mean(data.test.target**2)


def trial(key: jax.Array, data: Data, kernel: Kernel) -> dict[str, jax.Array]:
    """Return the excess risk over ridge, and the test risk."""
    predicted, best = (
        predict_without_targets(kernel(key, data.train), data.test),
        apply_head(data.reference, data.test),
    )
    excess = jnp.mean((predicted - best) ** 2)
    return {
        # Ridge's own rounding is no excess, and would stretch every logarithmic axis.
        "excess_risk": jnp.where(excess < 1e-10 * jnp.mean(best**2), 0, excess),
        "test_risk": risk_of(predicted, data.test.target),
    }


def risk_experiment(prepare: Callable[[Config], sweep.Setup]) -> sweep.Experiment:
    """Return the experiment that measures both risks in this setting."""
    return sweep.Experiment(
        config=Config,
        family=noisyhead.FAMILY,
        prepare=prepare,
        data=data,
        data_keys=DATA_KEYS,
        trial=trial,
        metrics=("excess_risk", "test_risk"),
    )


# The paper's low-dimensional setting: D = 5, L = ⌊√N⌋, λ = 5.


def prepare_low_dim(config: Config) -> sweep.Setup:
    """Set up the point with the paper's low-dimensional settings."""
    return setup(config, {"D": 5, "lam": 5.0}, paper={"step_factor": 0.95})


low_dim = risk_experiment(prepare_low_dim)


# The paper's high-dimensional setting: D = L = ⌊√N⌋, λ = N/D.


def prepare_high_dim(config: Config, step_factor: float = 0.1) -> sweep.Setup:
    """Set up the point with the paper's high-dimensional settings."""
    D = config.D or check_limit("noisyhead", "D", math.isqrt(config.N))
    return setup(config, {"D": D, "lam": config.N / D}, paper={"step_factor": step_factor, "T": 5})


high_dim = risk_experiment(prepare_high_dim)


# The high-dimensional setting with a tenth of its step, so that risk can be followed over T.

early_stopping = risk_experiment(functools.partial(prepare_high_dim, step_factor=0.01))


# The low-dimensional setting, with each method at its own defaults.


def prepare_utility(config: Config) -> sweep.Setup:
    """Set up the point at D = 5, leaving λ to each method."""
    # At a small λ the paper's rule would take millions of steps; 40 is what it takes at its own.
    return setup(config, {"D": 5, "reference_lam": config.lam or 1e-5}, paper={"T": 40})


utility = risk_experiment(prepare_utility)


# Deeper and softmax models on short prompts, where one head has a floor.

_TRANSFORMER_TESTS = 4000  # a deep model's errors have long tails


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerConfig(Config):
    method: str = "transformer"
    N: int = 16000
    L: int = 20
    D: int = 5


def prepare_transformer(config: TransformerConfig) -> sweep.Setup:
    """Set up the point, leaving every option to the method."""
    return setup(config, {"reference_lam": config.lam or 1e-5}, paper={})


def transformer_trial(key: jax.Array, data: Data, kernel: Kernel) -> dict[str, jax.Array]:
    """Return the test risk."""
    predicted = predict_without_targets(kernel(key, data.train), data.test)
    return {"test_risk": risk_of(predicted, data.test.target)}


transformer = sweep.Experiment(
    config=TransformerConfig,
    family=noisyhead.FAMILY,
    prepare=prepare_transformer,
    data=functools.partial(data, tests=_TRANSFORMER_TESTS),
    data_keys=DATA_KEYS,
    trial=transformer_trial,
    metrics=("test_risk",),
)


# How far one bad prompt moves the predictions: it gets +1 on every x and +c·N^p on every y.


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoisoningConfig(Config):
    N: int = 5000
    c: float = 2.0
    p: float = 2.0


Poisoned = tuple[Data, Prompts]  # the prompts, and the one to poison


class Attack(NamedTuple):
    """The method's kernel, what the poison adds to a label, and how prompts are reduced."""

    kernel: Kernel
    shift: float
    context_bound: float
    reads: str | None


def prepare_poisoning(config: PoisoningConfig) -> sweep.Setup:
    """Set up the point with the paper's poisoning settings."""
    N, L = config.N, config.L or 500
    if N < 2 or not (config.c > 0 and abs(math.log(config.c) + config.p * math.log(N)) < 35):
        raise InputError("poisoning needs N of at least 2, and c·N^p from 1e-15 to 1e15")
    radius = 0.1 * (config.label_bound or paper_label_bound(N, L)) ** 2 * math.sqrt(N / L)
    paper = {"step_factor": 1.0, "T": 8, "radius": radius}
    made = setup(with_clipped_residuals(config), {"L": L, "D": 5, "lam": 0.01}, paper)
    attack = Attack(
        made.args, config.c * N**config.p, made.derived["context_bound"], made.derived["reads"]
    )
    return dataclasses.replace(made, args=attack)


def poisoning_data(key: jax.Array, config: PoisoningConfig) -> Poisoned:
    """Draw the prompts, and a whole one to take the first one's place."""
    others_key, victim_key = jax.random.split(key)
    L, D = count("L", config.L), count("D", config.D)
    victim = prompts_of(config.tasks, victim_key, 1, L, D, config.tau)
    return data(others_key, config), victim


def poisoning_trial(key: jax.Array, drawn: Poisoned, attack: Attack) -> dict[str, jax.Array]:
    """Return how far the poison moves the predictions, with fresh and with shared noise."""
    prompts, victim = drawn
    shift, target = attack.shift, jnp.asarray(victim.target)
    poisoned = Prompts(
        victim.x + 1, victim.y + shift, victim.query + 1, target + shift, victim.mask
    )
    others = prompts.train.take(slice(1, None))

    def fit(key: jax.Array, prompt: Prompts) -> jax.Array:
        clipped = noisyhead.featurize(prompt, attack.context_bound).context
        one = dataclasses.replace(featurize_keeping(prompt, attack.reads), clipped=clipped)
        together = jax.tree.map(lambda *parts: jnp.concatenate(parts), one, others)
        return predict_without_targets(attack.kernel(key, together), prompts.test)

    # The clean fit, the poisoned one with fresh noise, and the poisoned one with the same noise.
    keys = jax.vmap(lambda i: jax.random.fold_in(key, i))(jnp.array([0, 1, 0]))
    versions = jax.tree.map(lambda clean, bad: jnp.stack([clean, bad, bad]), victim, poisoned)
    clean, fresh, shared = jax.vmap(fit)(keys, versions)
    return {
        "change": jnp.mean((fresh - clean) ** 2),
        "change_shared_noise": jnp.mean((shared - clean) ** 2),
    }


poisoning = sweep.Experiment(
    config=PoisoningConfig,
    family=noisyhead.FAMILY,
    prepare=prepare_poisoning,
    data=poisoning_data,
    data_keys=DATA_KEYS,
    trial=poisoning_trial,
    metrics=("change", "change_shared_noise"),
)
