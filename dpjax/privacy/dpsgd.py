"""DP-SGD for any loss: a Poisson sample, each record's gradient clipped, and Gaussian noise."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike

from dpjax.errors import InputError, count, positive
from dpjax.privacy import secure_keys
from dpjax.privacy.arrays import as_array, check_key
from dpjax.privacy.branches import in_a_branch
from dpjax.privacy.exact_sum import Total
from dpjax.privacy.gradient_clipping import clipped_sum, most_shuffled, on_devices, plan_blocks
from dpjax.privacy.gradient_factors import Factors, factor_gradient
from dpjax.privacy.mechanism import EXACT, Mechanism, calibrate
from dpjax.privacy.noise_ahead import MOST_STEPS, Noise, Steps, add_to_whole, draw_noise, in_rounds
from dpjax.privacy.release import OwnRelease, first_axes, is_flax_model
from dpjax.privacy.row_blocks import pad_rows
from dpjax.privacy.sampling import ADD_REMOVE, REPLACE
from dpjax.privacy.step_draws import Sample, Sizes, draw_samples, draw_step
from dpjax.pytrees import Static, as_pytree, is_known, static_field

if TYPE_CHECKING:
    import optax

_MOST_BATCH = 2**28
_LEAST_ROWS = 2  # fewer would be traced and compiled unlike any other number
_MOST_STD = 2**24  # in clips, so that the noise fits a `Total`


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plan:
    """The public values of a training run. Runs that differ in the first four share their code."""

    steps: int | jax.Array
    threshold: ArrayLike  # a record is sampled if its random word is at most this
    clip: float | jax.Array
    std: ArrayLike  # in clips
    N: int = static_field()
    batch_size: int = static_field()
    adjacency: str = static_field()


class Model(NamedTuple):
    """What is trained, and for a Flax model all the rest of it."""

    trained: Any
    graph: Any = None
    generators: Any = None  # the keys of its random streams, such as dropout's
    frozen: Any = None


class _Run(NamedTuple):
    """All that a training run reads, but for its key."""

    plan: Plan
    model: Model
    loss: Partial
    init: Partial
    update: Partial
    data: Any


_State = tuple[Any, Any]  # the trained arrays, and the optimiser's state


def dpsgd(
    loss: Callable[[Any, Any], ArrayLike],
    params: Any,
    optimizer: "optax.GradientTransformation",
    *,
    N: int,
    steps: int,
    batch_size: int,
    clip: float,
    epsilon: float,
    delta: float,
    unit: str = "record",
    adjacency: str = REPLACE,
    wrt: Any = None,
) -> Mechanism:
    """Make a mechanism that trains any model by DP-SGD (arXiv 1607.00133).

    Each step takes every record with the chance batch_size/N, clips each one's gradient, adds
    Gaussian noise to their sum, and gives the optimiser that sum over batch_size. A gradient that
    is not finite counts as zero.

    Args:
        loss: `loss(params, record)` returns one number. A record is the data without its first
            axis. What the function closes over must be public.
        params: The public start: a pytree of real arrays, or a Flax NNX model.
        optimizer: Any from optax that needs only gradients.
        N: The number of records. Under "add_remove" it is a public estimate of that.
        steps: The number of updates.
        batch_size: The records in a step, on average.
        clip: Each record's gradient is shortened to this L2 norm.
        epsilon: The budget of the whole run. With `math.inf` it clips, and adds no noise.
        delta: Between 0 and 1.
        unit: What a record is, for the guarantee.
        adjacency: "replace-one", or "add_remove", which most papers on DP-SGD report.
        wrt: Which variables of a Flax model to train, as an NNX filter; by default `nnx.Param`.

    Returns:
        A mechanism of a key and the data, a pytree of arrays with a record in each row. Its
        release's `value` is a trained copy of `params`. `save` and `load` keep the release.

    Examples:
        >>> import numpy as np
        >>> import optax
        >>> from dpjax import privacy
        >>> x = np.random.default_rng(0).normal(size=(5000, 2))
        >>> def loss(w, record):
        ...     return (record["x"] @ w - record["y"]) ** 2
        >>> train = privacy.dpsgd(
        ...     loss, np.zeros(2), optax.sgd(0.05),
        ...     N=5000, steps=200, batch_size=250, clip=1.0, epsilon=1, delta=1e-5,
        ... )
        >>> release = train(privacy.fresh_key(), {"x": x, "y": x @ [1.0, -2.0]})
        >>> [round(w) for w in release.value.tolist()]
        [1, -2]
        >>> print(release.guarantee.unit, release.noise)
        record exact
    """
    N, steps, batch_size = count("N", N), count("steps", steps), count("batch_size", batch_size)
    if batch_size > min(N, _MOST_BATCH):
        raise InputError(f"batch_size may be up to {min(N, _MOST_BATCH):,}, got {batch_size:,}")
    if steps >= 2**31 - MOST_STEPS:
        raise InputError(f"steps must be below 2^31 - {MOST_STEPS}, got {steps:,}")
    if not 1e-12 <= (clip := positive("clip", clip)) <= 1e12:
        raise InputError(f"clip must be from 1e-12 to 1e12, got {clip:g}")
    if not callable(loss):
        raise InputError(f"loss must be a function of (params, record), got {type(loss).__name__}")
    model = split_model(params, wrt)
    _check_optimizer(optimizer, model.trained)

    words = -(-batch_size * 2**32 // N)
    rate = words / 2**32  # the very rate that is drawn
    std, guarantee = calibrate(
        1.0 if adjacency == ADD_REMOVE else 2.0,
        epsilon,
        delta,
        unit=unit,
        steps=steps,
        sampling_rate=rate,
        adjacency=adjacency,
        row_bound=1.0 if rate < 1 else None,
    )
    if std > _MOST_STD:
        raise InputError(f"epsilon={epsilon:g} is too small: it needs noise of {std:.2g} clips")
    plan = Plan(steps, np.uint32(words - 1), clip, std, N, batch_size, adjacency)
    functions = map(as_pytree, (loss, optimizer.init, optimizer.update))
    settings = {"N": N, "steps": steps, "batch_size": batch_size, "clip": clip}
    settings |= {"adjacency": adjacency, "noise_multiplier": float(std)}  # type: ignore[dict-item]
    return Mechanism(
        Partial(_train, plan, model, *functions), guarantee, settings, noise=EXACT, N=N
    )


def split_model(params: Any, wrt: Any = None) -> Model:
    """Return the arrays to train, apart from the rest of a Flax model."""
    if is_flax_model(params):
        from flax import nnx

        filters = (nnx.Param if wrt is None else wrt, nnx.RngKey, ...)
        graph, trained, *rest = nnx.split(nnx.clone(params), *filters)
        model = Model(trained, graph, *rest)
    elif wrt is not None:
        raise InputError("wrt is for a Flax NNX model; otherwise give only the params to train")
    else:
        model = Model(params)
    trained = jax.tree.map(lambda leaf: jnp.asarray(as_array("params", leaf)), model.trained)
    if not sum(leaf.size for leaf in jax.tree.leaves(trained)):
        raise InputError("there is no parameter to train")
    for path, leaf in jax.tree.leaves_with_path(trained):
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            name = jax.tree_util.keystr(path, simple=True, separator=".") or "params"
            raise InputError(f"every parameter must be real, but {name} is {leaf.dtype}")
    return model._replace(trained=trained)


def join_model(model: Model) -> Any:
    """Return the parameters in the form that `split_model` was given."""
    if model.graph is None:
        return model.trained
    from flax import nnx

    return nnx.merge(model.graph, model.trained, model.generators, model.frozen, copy=True)


def _train(
    plan: Plan, model: Model, loss: Partial, init: Partial, update: Partial, key: Any, data: Any
) -> OwnRelease:
    check_key(key)
    run = _Run(plan, model, loss, init, update, _as_records(data, plan))
    if secure_keys.is_strong(key):
        trained = secure_keys.settled(_descend_exactly, key, run)
    else:
        trained = _descend(key, run)
    value = join_model(model._replace(trained=jax.tree.map(_on_one_device, trained)))
    return OwnRelease(value, axes_of_one_draw=first_axes(value))


def _on_one_device(array: jax.Array) -> jax.Array:
    """Return an array that is tied to no group of devices, so that any later code can use it."""
    return jnp.asarray(np.asarray(array)) if is_known(array) and len(array.devices()) > 1 else array


@jax.jit
def _descend(key: jax.Array, run: _Run) -> Any:
    """Return the trained arrays after all the steps, with a seeded key."""

    def take_step(number: jax.Array, state: _State) -> _State:
        draws = draw_step(jax.random.fold_in(key, number), _sizes(run), run.plan.threshold)
        return _take_step(run, *draws, state)

    return jax.lax.fori_loop(0, run.plan.steps, take_step, _start(run))[0]


def _descend_exactly(key: jax.Array, run: _Run) -> Any:
    """Return the trained arrays after all the steps, with a fresh key."""
    key, plan, sizes = secure_keys.for_this_process(key), run.plan, _sizes(run)
    state = _start(run)
    sample, _ = jax.eval_shape(lambda: draw_step(jax.random.key(0), sizes, np.uint32(0)))
    total, blocks = jax.eval_shape(_sum_gradients, run, sample, state[0])
    entries, scale = total.low.size, plan.std * blocks.value.steps_in_clip
    public = sizes._replace(rows=plan.N, shuffled=most_shuffled(plan.batch_size))
    if is_known(key) and is_known(plan.steps):
        run, state = on_devices((run, state), blocks.value)  # once, and not in every round

    def take_steps(steps: Steps, state: _State) -> _State:
        sample = draw_samples(key, steps, sizes, plan.threshold)
        noise = draw_noise(key, steps, (entries,), scale)
        return _take_steps(run, sample, noise, steps.number, state)

    state = in_rounds(take_steps, key, plan.steps, public.words + 2 * entries, state)
    return secure_keys.sealed(key, state[0])


def _sizes(run: _Run) -> Sizes:
    """Return how much a step draws, for the data with any blank rows that it gets."""
    rows = max(len(jax.tree.leaves(run.data)[0]), _LEAST_ROWS)
    seed_words = 2 if jax.tree.leaves(run.model.generators) else 0
    return Sizes(rows, min(rows, most_shuffled(run.plan.batch_size)), seed_words)


@jax.jit
def _start(run: _Run) -> _State:
    return run.model.trained, run.init(run.model.trained)


@jax.jit
def _take_steps(run: _Run, sample: Sample, noise: Noise, steps: ArrayLike, state: _State) -> _State:
    """Return the state after steps whose draws are stacked."""

    def take_step(t: jax.Array, state: _State) -> _State:
        own_sample, own_noise = jax.tree.map(lambda x: x[t], (sample, noise))
        return _take_step(run, own_sample, own_noise, state)

    return jax.lax.fori_loop(0, steps, take_step, state)


def _take_step(run: _Run, sample: Sample, noise: Noise, state: _State) -> _State:
    """Return the state after one update."""
    import optax  # it takes a second, which other mechanisms need not pay

    plan, (params, memory) = run.plan, state
    total, blocks = _sum_gradients(run, sample, params)

    def noisy_mean(total: Total) -> jax.Array:
        noisy = add_to_whole(total, noise, plan.std, blocks.value.steps_in_clip, _dtype_of(params))
        return noisy * (plan.clip / plan.batch_size)

    # Or a CPU would work the noise out again for each of the optimiser's uses of it.
    mean = _shaped_like(params, in_a_branch(plan.clip > 0, noisy_mean, total))
    updates, memory = run.update(mean, memory, params)
    return optax.apply_updates(params, updates), memory


@jax.jit
def _sum_gradients(run: _Run, sample: Sample, params: Any) -> tuple[Total, Static]:
    """Return the sum of the sample's clipped gradients, and the `Blocks` that it is in."""
    data, taken = run.data, sample.taken
    if (rows := len(jax.tree.leaves(data)[0])) < _LEAST_ROWS:
        data, taken = pad_rows(data, _LEAST_ROWS), taken & (jnp.arange(_LEAST_ROWS) < rows)

    records, record_loss = (data, sample.seeds), Partial(_record_loss, run.loss, run.model)
    gradient = factor_gradient(record_loss, params, _record_at(records, 0), _dtype_of(params))
    blocks = plan_blocks(gradient, run.plan.batch_size)
    factors_of = Partial(_factors_at, gradient.compute, params, records)
    return clipped_sum(factors_of, blocks, run.plan.clip, taken, sample.order), Static(blocks)


def _factors_at(compute: Partial, params: Any, records: Any, position: jax.Array) -> list[Factors]:
    return compute(params, _record_at(records, position))


def _record_at(records: Any, position: ArrayLike) -> Any:
    return jax.tree.map(lambda x: x[position], records)


def _dtype_of(params: Any) -> np.dtype:
    return jnp.result_type(jnp.float32, *jax.tree.leaves(params))


def _record_loss(loss: Partial, model: Model, trained: Any, record: tuple[Any, Any]) -> jax.Array:
    """Return one record's loss, with the model's random streams seeded for that record alone."""
    (values, seed), (streams, tree) = record, jax.tree.flatten(model.generators)
    if streams:
        keys = jax.random.split(jax.random.wrap_key_data(seed, impl="threefry2x32"), len(streams))
        streams = [jax.random.split(key, x.shape) for key, x in zip(keys, streams, strict=True)]
    model = model._replace(trained=trained, generators=jax.tree.unflatten(tree, streams))
    value = loss(join_model(model), values)
    if not isinstance(value, (jax.Array, float)):
        raise InputError(f"loss must return one number for a record, got {type(value).__name__}")
    if jnp.size(value) != 1 or not jnp.issubdtype(jnp.result_type(value), jnp.floating):
        raise InputError(
            "loss must return one real number for a record, "
            f"got {jnp.result_type(value)} with shape {jnp.shape(value)}"
        )
    return jnp.reshape(value, ())


def _as_records(data: Any, plan: Plan) -> Any:
    """Return the data as arrays with one number of rows, which the plan must allow."""
    data = jax.tree.map(lambda leaf: as_array("data", leaf), data)
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(data)}
    if len(lengths) != 1 or () in lengths:
        shapes = ", ".join(str(leaf.shape) for leaf in jax.tree.leaves(data)[:8]) or "none"
        raise InputError(f"data must be arrays with one row for each record, got shapes {shapes}")
    ((rows,),) = lengths
    if isinstance(data, list) and len(data) == plan.N:
        raise InputError(
            "data is a list, which could hold records or their parts; stack the records into "
            "arrays, and give several arrays as a tuple or a dict"
        )
    if rows != plan.N and plan.adjacency != ADD_REMOVE:
        raise InputError(f"data has {rows:,} records, but the training was planned for N={plan.N}")
    return data


def _check_optimizer(optimizer: Any, params: Any) -> None:
    """Try the optimiser on shapes alone, so that a mistake gets a plain message."""
    try:
        jax.eval_shape(lambda x: optimizer.update(x, optimizer.init(x), x), params)
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(
            "optimizer must be one like optax.adam(0.01), which needs gradients alone: "
            + str(error).splitlines()[0]
        ) from error


def _shaped_like(params: Any, flat: jax.Array) -> Any:
    """Cut a flat vector into the shapes and dtypes of the parameters."""
    leaves, tree = jax.tree.flatten(params)
    parts = jnp.split(flat, np.cumsum([leaf.size for leaf in leaves])[:-1])
    pairs = zip(parts, leaves, strict=True)
    return jax.tree.unflatten(tree, [x.reshape(to.shape).astype(to.dtype) for x, to in pairs])
