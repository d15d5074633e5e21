"""DP-SGD on prompts, for our own models and for a user's Flax model."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeGuard

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dpjax import privacy
from dpjax.errors import InputError, positive
from dpjax.noisyhead.problem import Problem, checked_count, checked_scale
from dpjax.noisyhead.prompts import (
    EXAMPLES,
    Features,
    Prompts,
    Shape,
    as_prompts,
    check_prompts,
    has_private_length,
    training_features,
)
from dpjax.privacy import Mechanism
from dpjax.privacy.arrays import check_key
from dpjax.privacy.dpsgd import split_model
from dpjax.privacy.row_blocks import map_blocks
from dpjax.privacy.sampling import ADD_REMOVE, REPLACE
from dpjax.pytrees import Static, static_field

if TYPE_CHECKING:
    import optax
    from flax import nnx

Params = dict[str, Any]  # a Flax model's parameters, as nested dicts of arrays

_STEPS = 600


def train_on_prompts(
    problem: Problem,
    loss: Callable[[Any, Any], jax.Array],
    params: Any,
    *,
    records: Partial,
    release: Partial,
    reads: str | None = None,
    usual_rate: float = 0.01,
    optimizer: "optax.GradientTransformation | None" = None,
    T: int | None,
    batch_size: int | None,
    gradient_bound: float | None,
    step_size: float | None = None,
    adjacency: str | None = None,
) -> Mechanism:
    """Return a mechanism that trains `params` on prompts. The options are `noisyhead.train`'s.

    `records` turns the prompts into the rows that `loss` takes, and `release` turns the trained
    parameters into the result. `usual_rate` suits the model where the noise is slight.
    """
    N, adjacency, T = problem.N, adjacency or REPLACE, checked_count("T", T) or _STEPS
    if batch_size is None:
        # About twenty passes. Fewer would need more noise in all, and more only cost time.
        batch_size = min(N, max(32, min(round(N * 19.2 / T), 4096)))
    clip = checked_scale("gradient_bound", gradient_bound) or 1.0
    rate = None
    if optimizer is None:
        # Adam's steps are of one size whatever the noise, so much noise calls for smaller ones.
        weights = sum(leaf.size for leaf in jax.tree.leaves(split_model(params).trained))
        noise = privacy.gaussian_multiplier(problem.epsilon, problem.delta) * math.sqrt(weights) / N
        rate = usual_rate / math.sqrt((1 + 400 * noise) * max(T / _STEPS, 1))
        rate = rate if step_size is None else positive("step_size", step_size)
        optimizer = cosine_adam(rate, T, eps=1e-8 * clip)
    train = privacy.dpsgd(
        loss,
        params,
        optimizer,
        N=N,
        steps=T,
        batch_size=batch_size,
        clip=clip,
        epsilon=problem.epsilon,
        delta=problem.delta,
        unit=problem.unit,
        adjacency=adjacency,
    )
    settings = {"T": T, "batch_size": batch_size, "gradient_bound": clip, "adjacency": adjacency}
    settings |= {"reads": reads, "step_size": rate}
    sizes = Static((problem.shape, problem.L, reads, adjacency == ADD_REMOVE))
    kernel = Partial(_train, sizes, records, train.kernel, release)
    return dataclasses.replace(train, kernel=kernel, settings=settings)


def cosine_adam(rate: float, steps: int, *, eps: float) -> "optax.GradientTransformation":
    """Return Adam with a cosine decay. Its numbers are traced, not compiled."""
    import optax  # it takes a second, which the other methods need not pay

    numbers = rate, steps, eps
    return optax.GradientTransformation(Partial(_init, numbers), Partial(_update, numbers))


def _adam(rate: ArrayLike, steps: ArrayLike, eps: ArrayLike) -> "optax.GradientTransformation":
    import optax

    return optax.adam(lambda t: rate * (1 + jnp.cos(jnp.pi * t / steps)) / 2, eps=eps)


def _init(numbers: tuple[ArrayLike, ...], params: "optax.Params") -> "optax.OptState":
    return _adam(*numbers).init(params)


def _update(
    numbers: tuple[ArrayLike, ...],
    gradient: "optax.Updates",
    state: "optax.OptState",
    params: "optax.Params",
) -> tuple["optax.Updates", "optax.OptState"]:
    return _adam(*numbers).update(gradient, state, params)


def _train(
    sizes: Static,
    records: Partial,
    train: Partial,
    release: Partial,
    key: jax.Array,
    prompts: Prompts | Features,
) -> Any:
    """Check the prompts against the plan, train on them, and return the release."""
    check_key(key)
    (key,) = jax.random.split(key, 1)  # so that JAX's check for reused keys sees this use
    # Only the two ends are jitted, so that a fresh key can draw between the trainer's steps.
    return _apply(release, train(key, _checked_records(sizes, records, prompts)).value)


@jax.jit
def _checked_records(sizes: Static, records: Partial, prompts: Prompts | Features) -> Any:
    """Return the rows to train on, in shapes that show nothing private."""
    shape, L, reads, takes_any_number = sizes.value
    prompts, (rows, _, _) = check_prompts(prompts)
    N = rows if takes_any_number else shape.N
    training_features(prompts, Shape(N, shape.D))  # for its checks
    if has_private_length(prompts) and (reads == EXAMPLES or takes_any_number):
        prompts = _pad_to_length(L, as_prompts(prompts))
    return map_blocks(records, prompts) if takes_any_number else records(prompts)


@jax.jit
def _apply(function: Partial, value: Any) -> Any:
    return function(value)


def train(
    problem: Problem,
    model: "nnx.Module",
    *,
    optimizer: "optax.GradientTransformation | None" = None,
    loss: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
    T: int | None = None,
    batch_size: int | None = None,
    gradient_bound: float | None = None,
    step_size: float | None = None,
    adjacency: str | None = None,
) -> Mechanism:
    """Make a method's mechanism from a Flax NNX model, which it trains by DP-SGD.

    Each step takes every prompt with the chance batch_size/N, clips each one's gradient, and adds
    Gaussian noise to their sum. Only the model's `nnx.Param`s are trained and released. An option
    left out follows from the problem's sizes and budget.

    Args:
        problem: The public sizes and budget.
        model: Called as `model(x, y, query, mask)` on one prompt, with shapes (L, D), (L,), (D,)
            and (L,). It returns the prediction. Its initial state must be public.
        optimizer: Any from optax that needs only gradients; by default Adam, with a cosine decay.
        loss: Of a prediction and its target; by default their squared difference.
        T: The steps.
        batch_size: The prompts in a step, on average.
        gradient_bound: Each prompt's gradient is clipped to this norm; 1 by default.
        step_size: The default optimiser's first learning rate.
        adjacency: "replace-one", the default, or "add_remove". Then the problem's N is a public
            estimate, and the mechanism takes any number of prompts.

    Returns:
        A mechanism whose release has `params` and `predict`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from dpjax import noisyhead, privacy
        >>> class Scale(nnx.Module):
        ...     def __init__(self):
        ...         self.c = nnx.Param(jnp.zeros(()))
        ...     def __call__(self, x, y, query, mask):
        ...         return self.c[...] * jnp.mean(y * (x @ query), where=mask)
        >>> def scale(problem):
        ...     return noisyhead.train(problem, Scale(), T=100, step_size=0.1)
        >>> prompts = noisyhead.sample_prompts(privacy.seeded_key(0), N=2000, L=10, D=1)
        >>> key = privacy.seeded_key(1)
        >>> made = noisyhead.fit(key, prompts, epsilon=1, delta=1e-5, method=scale)
        >>> abs(float(made.params["c"]) - 1) < 0.1
        True
    """
    if not is_module(model):
        raise InputError(f"model must be an nnx.Module, got {type(model).__name__}")
    if optimizer is not None and step_size is not None:
        raise InputError("step_size is for the default optimiser; give yours its own")
    start = _split(model)
    _check_call(start, problem)
    return train_on_prompts(
        problem,
        Partial(_prompt_loss, Static(loss or _squared)),
        model,
        records=Partial(as_prompts),
        release=Partial(_as_release, Static(start.frame)),
        reads=EXAMPLES,
        usual_rate=0.01,
        optimizer=optimizer,
        T=T,
        batch_size=batch_size,
        gradient_bound=gradient_bound,
        step_size=step_size,
        adjacency=adjacency,
    )


def is_module(value: object) -> TypeGuard["nnx.Module"]:
    """Return whether this is a Flax NNX model."""
    from flax import nnx

    return isinstance(value, nnx.Module)


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """All of a user's model but the values of its parameters."""

    graph: "nnx.GraphDef[nnx.Module]"
    params: "nnx.State"
    rest: "nnx.State"

    def module(self, params: Params) -> "nnx.Module":
        from flax import nnx

        state = jax.tree.map(lambda x: x, self.params)
        nnx.replace_by_pure_dict(state, params)
        return nnx.merge(self.graph, state, self.rest, copy=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Model:
    """A user's model, trained. `params` is a nested dict of arrays."""

    params: Params
    frame: Structure = static_field()

    def module(self) -> "nnx.Module":
        """Return a copy of the Flax model with these parameters, in evaluation mode."""
        module = self.frame.module(self.params)
        module.eval()
        return module

    def predict(self, prompts: Prompts | Features) -> jax.Array:
        return _predict(self, as_prompts(prompts))


@jax.jit
def _predict(model: Model, prompts: Prompts) -> jax.Array:
    return jax.lax.map(lambda prompt: _answer(model.module(), prompt), prompts, batch_size=256)


def restore_model(model: "nnx.Module", **arrays: jax.Array) -> Model:
    """Return `model` with the parameters in a saved release of it."""
    leaves, tree = jax.tree.flatten_with_path(_split(model))
    name = functools.partial(jax.tree_util.keystr, simple=True, separator="_")
    shapes = {name(place): leaf.shape for place, leaf in leaves}
    if shapes != {key: array.shape for key, array in arrays.items()}:
        raise TypeError(f"its parameters are {shapes}")
    return jax.tree.unflatten(tree, [arrays[key] for key in shapes])


def _check_call(start: Model, problem: Problem) -> None:
    """Try the model on shapes alone, so that a mistake gets a plain message."""
    L, D = problem.L or 2, problem.D
    prompt = Prompts(jnp.zeros((L, D)), jnp.zeros(L), jnp.zeros(D), None, jnp.ones(L, bool))
    try:
        jax.eval_shape(lambda params: _answer(start.frame.module(params), prompt), start.params)
    except (AttributeError, TypeError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"model(x, y, query, mask) fails at L={L} and D={D}: {cause}") from error


def _split(model: "nnx.Module") -> Model:
    """Return a Flax model as its parameters and its structure."""
    from flax import nnx

    graph, params, *rest = nnx.split(nnx.clone(model), nnx.Param, ...)
    return Model(nnx.to_pure_dict(params), Structure(graph, params, rest[0]))


def _answer(model: "nnx.Module", prompt: Prompts) -> jax.Array:
    """Return the model's one number for one prompt."""
    answer = model(prompt.x, prompt.y, prompt.query, prompt.mask)
    if jnp.size(answer) != 1:
        raise InputError(
            f"model must return one number for a prompt, got {jnp.shape(answer)}; "
            "privacy.dpsgd trains any other"
        )
    return jnp.reshape(answer, ())


def _squared(predicted: jax.Array, target: jax.Array) -> jax.Array:
    return (predicted - target) ** 2


def _prompt_loss(loss: Static, model: "nnx.Module", prompt: Prompts) -> jax.Array:
    return jnp.sum(loss.value(_answer(model, prompt), prompt.target))


def _pad_to_length(L: int | None, whole: Any) -> Prompts:
    """Pad the prompts to a public length, since a model sees how far that is, and rounds by it."""
    if L is None or whole.mask.shape[1] > L:
        raise InputError("prompts with a mask need a public L, at least as long as they are")
    more = [(0, 0), (0, L - whole.mask.shape[1]), (0, 0)]
    x, y, mask = (jnp.pad(part, more[: part.ndim]) for part in (whole.x, whole.y, whole.mask))
    return Prompts(x, y, whole.query, whole.target, mask)


def _as_release(frame: Static, model: "nnx.Module") -> Model:
    return Model(_split(model).params, frame.value)
