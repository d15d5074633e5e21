"""The keys and stages that the softmax attention experiments share."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from dpjax import attention, sweep
from dpjax.attention.blocks import exact_attention
from dpjax.attention.problem import Context
from dpjax.attention.sketch import Sketch
from dpjax.attention.trees import Trees
from dpjax.errors import InputError
from dpjax.experiments.common import Kernel, setup_of, with_baselines
from dpjax.privacy import Mechanism


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(sweep.Config):
    method: str = "sketch"
    epsilon: float = 1.0
    delta: float = 1e-5
    N: int | None = None
    D: int | None = None
    M: int | None = None  # queries
    scale: float | None = None
    group: int = 1
    # The options that have a column in the results.
    degree: int | None = None
    cells: int | None = None
    noise: str = "laplace"
    adaptive: bool = False
    adjacency: str | None = None
    options: str | None = None


class Data(NamedTuple):
    """Queries, keys and values, with their exact attention."""

    Q: jax.Array
    K: jax.Array
    V: jax.Array
    exact: jax.Array

    @classmethod
    def of(cls, Q: jax.Array, K: jax.Array, V: jax.Array, scale: float | None) -> "Data":
        """Return the data for these rows, after computing their exact attention."""
        assert scale is not None  # `setup` has derived it
        return cls(Q, K, V, exact_attention(Q, K, V, scale))


def mean(problem: attention.Problem) -> Mechanism:
    """Answer every query with the mean of V, without noise: what the keys have to improve on."""
    return Mechanism(Partial(_mean), None)


def exact(problem: attention.Problem) -> Mechanism:
    """Answer with softmax attention itself, without noise."""
    return Mechanism(Partial(_exact, problem.scale), None)


def _mean(key: jax.Array, context: Context) -> jax.Array:
    return jnp.tile(context[1].mean(0), (len(context.Q), 1))


def _exact(scale: float, key: jax.Array, context: Context) -> jax.Array:
    return exact_attention(context.Q, *context, scale)


FAMILY = with_baselines(attention.FAMILY, mean, exact)


def setup(config: Config, N: int, D: int, Dv: int, M: int, **bounds: Any) -> sweep.Setup:
    """Set up the point's method, for a problem of this shape and these bounds."""
    facts = {key: getattr(config, key) for key in ("epsilon", "delta", "scale", "group")}
    problem = attention.Problem(N=N, M=M, D=D, Dv=Dv, **facts, **bounds)
    mechanism = sweep.mechanism_for(FAMILY, config, problem)
    return setup_of(FAMILY, config, mechanism, N=N, D=D, M=M, scale=problem.scale)


def answers(key: jax.Array, kernel: Kernel, Q: jax.Array, K: jax.Array, V: jax.Array) -> jax.Array:
    """Run the method, and return its answers to Q, whether it gives a release or answers."""
    made = kernel(key, Context.of(K, V, Q))
    if isinstance(made, Sketch) and made.rows.ndim:
        raise InputError("this method answers at each position, and here all queries see all rows")
    if not isinstance(made, jax.Array):
        outside = "clip" if isinstance(made, (Sketch, Trees)) else "error"
        made = attention.attend(made, Q, outside=outside)
    if jnp.shape(made) != (wanted := (len(Q), V.shape[1])):
        raise InputError(f"attend must return shape {wanted}, got {jnp.shape(made)}")
    return made


def rmse(estimate: jax.Array, truth: jax.Array) -> jax.Array:
    """Return the root mean squared error."""
    return jnp.sqrt(jnp.mean((estimate - truth) ** 2))


def estimate(key: jax.Array, data: Data, kernel: Kernel) -> jax.Array:
    """Return the method's answers. `exact` gets the stored ones, so that its error is 0."""
    if getattr(kernel, "func", None) is _exact:
        return data.exact
    return answers(key, kernel, data.Q, data.K, data.V)


def trial(key: jax.Array, data: Data, kernel: Kernel) -> dict[str, jax.Array]:
    """Return the method's error against exact attention."""
    return {"rmse": rmse(estimate(key, data, kernel), data.exact)}
