"""A mechanism, and the noise scale that ties it to its guarantee."""

import contextlib
import contextvars
import dataclasses
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from dpjax.compiler import check_sound
from dpjax.errors import InputError, positive, unknown
from dpjax.privacy import secure_keys
from dpjax.privacy.accounting import check_sampling, gaussian_epsilon, gaussian_multiplier
from dpjax.privacy.arrays import check_key, using
from dpjax.privacy.exactness import Flaw, find_flaw
from dpjax.privacy.guarantee import Guarantee
from dpjax.privacy.ledger import check_delta
from dpjax.privacy.release import EXACT, FLOATS, SEEDED, UNSTATED, OwnRelease, Release
from dpjax.privacy.sampling import REPLACE
from dpjax.pytrees import is_known

log = logging.getLogger("dpjax")


_is_in_kernel = contextvars.ContextVar("is_in_kernel", default=False)


@contextlib.contextmanager
def in_kernel() -> Iterator[None]:
    """Run a kernel. The mechanisms that it calls release nothing, so their δ is not limited."""
    token = _is_in_kernel.set(True)
    try:
        yield
    finally:
        _is_in_kernel.reset(token)


def _whole(data: Any) -> Any:
    return data


@dataclasses.dataclass(frozen=True, eq=False)
class Mechanism:
    """A pure function from a key and private data to a release, with the guarantee it meets.

    Attributes:
        kernel: The function. Ours are `jax.tree_util.Partial`s whose leaves are the noise scale
            and the bounds: passed as an argument to a jitted function, one compiles for every ε.
        guarantee: What one call promises, or None.
        settings: The public values in use, derived ones included.
        noise: What you expect of its noise with a fresh key. A release's own label is worked out
            from the kernel's trace. With "exact", a warning says why a release falls short. With
            "floating-point", a release that is not exact says that, and not "unstated".
        private: Picks from the data the part that the guarantee protects; by default all of it.
        N: The number of units, if it is known. A fresh key is refused if δ is over 1/N or 0.01.

    Examples:
        A private count. Replacing one row changes it by 1 at most.

        >>> import jax
        >>> import numpy as np
        >>> from dpjax import privacy
        >>> std, guarantee = privacy.calibrate(1.0, epsilon=1, delta=1e-5, unit="row")
        >>> @jax.jit
        ... def count(key, ages):
        ...     return privacy.noisy_sum(key, ages >= 18, bound=1.0, std=std)
        >>> adults = privacy.Mechanism(count, guarantee)
        >>> abs(float(adults(privacy.seeded_key(0), np.arange(100))) - 82) < 15
        True
    """

    kernel: Callable[[jax.Array, Any], Any]
    guarantee: Guarantee | None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    noise: str = dataclasses.field(default=UNSTATED, kw_only=True)
    private: Callable[[Any], Any] = dataclasses.field(default=_whole, kw_only=True)
    N: int | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.noise not in (EXACT, FLOATS, UNSTATED):
            raise unknown("noise", self.noise, (EXACT, FLOATS, UNSTATED))

    def __call__(self, key: jax.Array, data: Any) -> Any:
        """Make one release. Each call spends the budget again.

        To use a fresh key again, on other data or with another mechanism, is an error, unless it
        gives the very same release. A seeded key that vmap shares between data sets gives releases
        with the guarantee None.

        Args:
            key: A JAX key, used once. Take `fresh_key()` for a release that will be published.
            data: The private data, in the form that the kernel takes.

        Returns:
            The release. If it is a dataclass with a `guarantee` field, that is filled in.

        Raises:
            InputError: With a fresh key, if the kernel draws noise on a constant and then adds it
                to private values, or if δ is too large.
        """
        if secure_keys.is_strong(key) and not _is_in_kernel.get():
            check_delta(self.guarantee, self.N or 1)
        # A Partial takes only numbers. Any other kernel may have a use for text.
        with using(key, data if isinstance(self.kernel, Partial) else None):
            release, flaw = run(self, key, data)
        if dataclasses.is_dataclass(release) and hasattr(release, "guarantee"):
            shared = _shares_key(key, data)
            stamp: dict[str, Any] = {"guarantee": None if shared else self.guarantee}
            if isinstance(release, Release):  # a user's own field of that name is left alone
                stamp["noise"] = label_for(self, flaw)
            return dataclasses.replace(release, **stamp)  # type: ignore[type-var]
        return release


def make_release(mechanism: Mechanism, key: jax.Array, data: Any, family: str) -> Any:
    """Return one release that carries its guarantee. A user's type comes in an `OwnRelease`."""

    def kernel(key: jax.Array, data: Any) -> Any:
        made = mechanism.kernel(key, data)
        if isinstance(made, OwnRelease):
            return dataclasses.replace(made, family=family)
        # Only the family's own types can be loaded again: a user's subclass of one cannot.
        is_ours = isinstance(made, Release) and vars(type(made)).get("family") == family
        return made if is_ours else OwnRelease(made, family=family)

    warn(mechanism.settings)
    return dataclasses.replace(mechanism, kernel=kernel)(key, data)


def run(mechanism: Mechanism, key: jax.Array, data: Any) -> tuple[Any, Flaw | None]:
    """Return the kernel's result, and the reason that its noise is not exact, or None."""
    flaw = flaw_of(mechanism, key, data)
    if flaw is Flaw.ADDED_LATER:
        raise InputError(f"this mechanism cannot keep its guarantee: {flaw.value}")
    return run_bound(mechanism, key, data, is_exact=flaw is None), flaw


def label_for(mechanism: Mechanism, flaw: Flaw | None) -> str:
    """Return a release's `noise`, and warn if it was wrongly expected to be exact."""
    if flaw is None:
        return EXACT
    if flaw is Flaw.SEEDED:
        return SEEDED
    if mechanism.guarantee and mechanism.noise == EXACT:
        warnings.warn(f"this release is not labelled exact: {flaw.value}", stacklevel=3)
    return FLOATS if flaw is Flaw.FLOATS or mechanism.noise == FLOATS else UNSTATED


def run_bound(
    mechanism: Mechanism, key: jax.Array, data: Any, *more: Any, is_exact: bool = False
) -> Any:
    """Run the kernel, and refuse a fresh key that has already made a different release.

    The exact sampler checks each value that it noises. Any other noise is tied to the data, and
    then to the result, since only that shows two kernels sharing a key.
    """

    def checked(key: jax.Array) -> Any:
        with in_kernel():
            release = mechanism.kernel(key, data, *more)
        return (
            secure_keys.sealed(key, release)
            if secure_keys.is_strong(key) and not is_exact
            else release
        )

    check_sound()
    return secure_keys.settled(checked, bind_key(mechanism, key, None if is_exact else data))


def flaw_of(mechanism: Mechanism, key: jax.Array, data: Any) -> Flaw | None:
    """Return the reason that the noise of `mechanism(key, data)` is not exact, or None."""
    if not secure_keys.is_strong(key):
        return Flaw.SEEDED
    check_key(key)
    if mechanism.guarantee is None:
        return Flaw.NO_GUARANTEE
    with in_kernel():
        return find_flaw(mechanism.kernel, key, data, mechanism.guarantee, mechanism.private)


def key_for(mechanism: Mechanism, key: jax.Array, data: Any) -> jax.Array:
    """Return the key that the kernel gets in the call `mechanism(key, data)`."""
    return bind_key(mechanism, key, data if flaw_of(mechanism, key, data) else None)


def bind_key(mechanism: Mechanism, key: jax.Array, data: Any) -> jax.Array:
    """Derive a key for this mechanism and data alone. A seeded key is returned as it is."""
    if not secure_keys.is_strong(key):
        return key
    check_key(key)
    return secure_keys.bind(key, data, label=repr((mechanism.guarantee, mechanism.settings)))


def traceable(mechanism: Mechanism) -> Partial:
    """Return a mechanism's kernel as a pytree, which a jitted function can take as an argument."""
    kernel = mechanism.kernel
    return kernel if isinstance(kernel, Partial) else Partial(lambda key, data: kernel(key, data))


def _shares_key(key: jax.Array, data: object) -> bool:
    """Say whether some vmap around this call runs over the data, with one key for all of it."""

    def plain(leaf: jax.Array) -> jax.Array:  # so that the probe uses up no key, and no gradient
        is_key = secure_keys.is_key(leaf)
        return jax.random.key_data(leaf) if is_key else jax.lax.stop_gradient(leaf)

    keys, leaves = (
        [plain(leaf) for leaf in jax.tree.leaves(tree) if not is_known(leaf)]
        for tree in (key, data)
    )
    shared = []

    @jax.custom_batching.custom_vmap
    def probe(keys: list[jax.Array], leaves: list[jax.Array]) -> tuple[()]:
        return ()

    @probe.def_vmap
    def note(_: int, batched: Any, keys: list[jax.Array], leaves: list[jax.Array]) -> Any:
        shared.append(any(batched[1]) and not any(batched[0]))
        return probe(keys, leaves), ()  # the next vmap outwards sees this call

    if leaves:
        probe(keys, leaves)
    return any(shared)


def calibrate(
    sensitivity: float,
    epsilon: float,
    delta: float,
    *,
    unit: str,
    steps: int = 1,
    sampling_rate: float = 1.0,
    adjacency: str = REPLACE,
    row_bound: float | None = None,
) -> tuple[np.float32, Guarantee | None]:
    """Choose the Gaussian noise for a privacy budget, and state the guarantee that it gives.

    The standard deviation is sensitivity × `gaussian_multiplier(epsilon, delta, steps)`. The
    guarantee holds only if the sensitivity does, so clip the data to make it true.

    Args:
        sensitivity: The most that one release differs between neighbours, in L2 norm. For a sum
            of vectors of norm at most C it is 2C, or C under "add_remove".
        epsilon: The budget of all the releases together.
        delta: Between 0 and 1.
        unit: What is protected, such as "row".
        steps: The number of releases.
        sampling_rate: The chance that a unit is in a release's sum, independently of the others
            and of earlier releases (Poisson sampling). Who was sampled must stay secret.
        adjacency: "replace-one" or "add_remove".
        row_bound: The most that one unit adds to the sum, in L2 norm. Sampling under
            "replace-one" needs it, and a sensitivity of twice that, even for a count.

    Returns:
        The standard deviation, rounded up to a float32, and the guarantee that this very number
        gives. For ε=inf they are 0 and None.

    Examples:
        >>> from dpjax import privacy
        >>> std, guarantee = privacy.calibrate(2.0, epsilon=1, delta=1e-5, unit="row")
        >>> print(f"{std:.4f}", guarantee)
        7.4613 (epsilon=1, delta=1e-05)-DP per row, replace-one
    """
    how: dict[str, Any] = {"steps": steps, "sampling_rate": sampling_rate, "adjacency": adjacency}
    _check_row_bound(row_bound, sensitivity, *check_sampling(sampling_rate, adjacency, delta))
    multiplier = gaussian_multiplier(epsilon, delta, **how)
    while True:
        std, guarantee = certify(sensitivity, multiplier, delta, unit=unit, **how)
        if not (guarantee and guarantee.sampled and guarantee.epsilon > epsilon):
            return std, guarantee
        multiplier *= 1.001  # the accountant's rounding is not monotone


def _check_row_bound(bound: float | None, sensitivity: float, rate: float, adjacency: str) -> None:
    """Refuse sampling unless the sensitivity also covers a unit that is left out, and adds zero."""
    if bound is None:
        if rate < 1 and adjacency == REPLACE:
            raise InputError(
                "sampling under replace-one needs row_bound, the most that a unit adds"
            )
    elif rate == 1:
        raise InputError("row_bound is only for a sampling_rate below 1")
    elif positive("sensitivity", sensitivity) < (
        least := positive("row_bound", bound) * (2 if adjacency == REPLACE else 1)
    ):
        raise InputError(
            f"with sampling and this row_bound, sensitivity must be at least {least:g}"
        )


def certify(
    sensitivity: float,
    multiplier: float,
    delta: float,
    *,
    unit: str,
    steps: int = 1,
    sampling_rate: float = 1.0,
    adjacency: str = REPLACE,
) -> tuple[np.float32, Guarantee | None]:
    """Return the noise and the guarantee as `calibrate` does, for a multiplier that is given."""
    sensitivity = positive("sensitivity", sensitivity)
    rate, adjacency = check_sampling(sampling_rate, adjacency, delta)
    if multiplier == 0:
        return np.float32(0), None
    wanted = sensitivity * multiplier
    if not 1e-30 <= wanted <= 1e30:
        raise InputError(f"noise of scale {wanted:g} does not fit float32; rescale the bounds")
    std = np.nextafter(np.float32(wanted), np.float32(np.inf))
    added = float(std) / sensitivity
    epsilon = gaussian_epsilon(added, delta, steps, sampling_rate=rate, adjacency=adjacency)
    if epsilon == math.inf:
        return std, None
    stated = Guarantee(epsilon, float(delta), unit, adjacency)
    if rate < 1:
        return std, dataclasses.replace(stated, sampled=((added, rate, int(steps)),))
    return std, dataclasses.replace(stated, mu=math.sqrt(steps) / added)


def low_signal_warning(needed: float, rows: int, helps: str) -> dict[str, str]:
    """Return the setting `warning` if there are fewer rows than the noise needs, and else none."""
    if needed <= rows:
        return {}
    return {
        "warning": f"noise will swamp the answers: at this budget they need about "
        f"{float(f'{needed:.2g}'):,.0f} rows or more, and there are {rows:,}. "
        f"What would help: more rows, a larger epsilon, {helps}"
    }


def warn(settings: Mapping[str, Any]) -> None:
    """Log the warning in a mechanism's settings, if it has one."""
    if "warning" in settings:
        log.warning("%s", settings["warning"])
