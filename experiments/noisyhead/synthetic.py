"""Risk on the paper's synthetic prompts: the stages that its experiments share."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dpjax import noisyhead, sweep
from dpjax.errors import InputError, count, positive
from dpjax.experiments.noisyhead import common
from dpjax.noisyhead import Features
from dpjax.noisyhead.detail import kept
from dpjax.noisyhead.distributions import distribution, draw_tasks
from dpjax.noisyhead.head import answers
from dpjax.noisyhead.methods.baselines import solve_ridge
from dpjax.noisyhead.methods.published import paper_label_bound
from dpjax.noisyhead.prompts import apply, featurize
from dpjax.noisyhead.sampling import sample_clipped, sample_prompts

TEST_PROMPTS = 500
_PAPERS = "isotropic"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tasks:
    """What the prompts are drawn from."""

    tau: float = 0.0  # the labels' noise
    context_bound: float | None = None  # where `published` clips the examples' labels
    tasks: str = _PAPERS
    test_tasks: str | None = None  # by default as in training
    test_L: int | None = None
    reference_lam: float | None = None  # of the ridge fit that excess_risk is measured from
    reads: str | None = None


DATA_KEYS = ("N", "L", "D", *(field.name for field in dataclasses.fields(Tasks)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(Tasks, common.Config):
    N: int = 1000


class Data(NamedTuple):
    train: Features  # with `clipped`
    test: Features
    reference: jax.Array  # ridge on `train`


def setup(config: Config, shared: Mapping[str, Any], paper: Mapping[str, Any]) -> sweep.Setup:
    """Derive what the config leaves open: `shared` for every method, `paper` for `published`."""
    if not 0 <= config.tau < math.inf:
        raise InputError(f"tau must be at least 0 and finite, got {config.tau}")
    given = {key: value for key, value in vars(config).items() if value is not None}
    values = {"L": math.isqrt(config.N), **shared} | given
    shape = {key: values[key] for key in ("N", "L", "D")}
    lam = positive("reference_lam", values.setdefault("reference_lam", values.get("lam")))
    defaults = {"published": paper, "ridge": {"lam": lam}}.get(config.method, {})
    if "lam" in values:
        defaults = {**defaults, "lam": values["lam"]}
    made = common.setup(config, defaults=defaults, **shape)
    for name in (config.tasks, config.test_tasks or config.tasks):
        distribution(name)
    count("test_L", shape["L"] if config.test_L is None else config.test_L)
    bound = config.label_bound or paper_label_bound(shape["N"], shape["L"])
    if not values.setdefault("context_bound", bound) > 0:
        raise InputError(f"context_bound must be above 0, got {config.context_bound}")
    return dataclasses.replace(made, derived={**made.derived, **values})


def run_by(method: str, config: Any) -> Any:
    """The point with one of our methods, to compare with. A user's options are not for it."""
    options = config.options if config.method in noisyhead.FAMILY.methods else None
    return dataclasses.replace(config, method=method, options=options)


def data(key: jax.Array, config: Any, tests: int = TEST_PROMPTS) -> Data:
    """Every method sees the same prompts, however much of them it reads."""
    N, test_key = config.N, jax.random.fold_in(key, 1)
    both = _draw(config.tasks, key, N + tests, config.L, config)
    train, test = both.take(slice(N)), both.take(slice(N, None))
    if (other := (config.test_tasks or config.tasks, config.test_L or config.L)) != (
        config.tasks,
        config.L,
    ):
        test = _draw(other[0], test_key, tests, other[1], config)
    test = dataclasses.replace(test, clipped=None)
    return Data(train, test, solve_ridge(train, config.reference_lam))


def prompts_of(tasks: str, key: jax.Array, *sizes: Any) -> noisyhead.Prompts:
    """For N, L, D and τ."""
    return sample_prompts(key, *sizes) if tasks == _PAPERS else draw_tasks(tasks, key, *sizes)


def _draw(tasks: str, key: jax.Array, N: int, L: int, config: Any) -> Features:
    sizes, bound = (N, L, config.D, config.tau), config.context_bound
    if tasks == _PAPERS and not config.reads:
        raw, clipped = sample_clipped(key, *sizes, (math.inf, bound))
        return dataclasses.replace(raw, clipped=clipped.context)
    prompts = prompts_of(tasks, key, *sizes)
    return dataclasses.replace(
        kept(prompts, config.reads), clipped=featurize(prompts, bound).context
    )


def risk_of(predicted: jax.Array, target: jax.Array) -> jax.Array:
    """An exact answer's rounding counts as 0, or it would stretch every logarithmic axis."""
    risk = jnp.mean((predicted - target) ** 2)
    return jnp.where(risk < 1e-8 * jnp.mean(target**2), 0, risk)


def trial(key: jax.Array, data: Data, kernel: Any) -> dict[str, jax.Array]:
    predicted, best = answers(kernel(key, data.train), data.test), apply(data.reference, data.test)
    excess = jnp.mean((predicted - best) ** 2)
    return {
        # Ridge's own rounding is no excess, and would stretch every logarithmic axis.
        "excess_risk": jnp.where(excess < 1e-10 * jnp.mean(best**2), 0, excess),
        "test_risk": risk_of(predicted, data.test.target),
    }


def risk_experiment(prepare: Callable[[Config], sweep.Setup]) -> sweep.Experiment:
    return sweep.Experiment(
        config=Config,
        family=noisyhead.FAMILY,
        prepare=prepare,
        data=data,
        data_keys=DATA_KEYS,
        trial=trial,
        metrics=("excess_risk", "test_risk"),
    )
