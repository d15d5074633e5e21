"""A release, and its file: safetensors, with the guarantee and the public facts in the header."""

import contextlib
import dataclasses
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from dpjax.errors import InputError, as_path
from dpjax.io.atomic import write_new
from dpjax.privacy.guarantee import Guarantee, as_json
from dpjax.privacy.ledger import check_delta
from dpjax.pytrees import static_field

# How a release's noise was made.
EXACT, FLOATS, UNSTATED, SEEDED = "exact", "floating-point", "unstated", "seeded"

# Version 1 does not say how its noise was made. Version 2 took "exact" at the method's word, and
# gave a seeded release a guarantee.
FORMAT = 3
NO_FAMILY = "privacy"  # in the file of an `OwnRelease` that no family made
LAYOUT = 1  # the version of a public fact that names a layout: "own", "model" or "slots"

Arrays = dict[str, np.ndarray]
Facts = dict[str, Any]  # as JSON holds them


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Release:
    """What a mechanism gives out: noisy arrays, their guarantee, and public facts.

    Each family's releases are dataclasses that extend it. Their arrays are the value, and their
    static fields are the public facts. Under a guarantee, all of it may be published.

    Attributes:
        guarantee: None if it is not private.
        noise: How its noise was made: "exact", "floating-point", "unstated" or "seeded".
    """

    family: ClassVar[str] = ""  # the family whose `load` reads it; without one it cannot be saved

    guarantee: Guarantee | None = static_field(None)
    noise: str = static_field(UNSTATED)

    @property
    def saved_arrays(self) -> Arrays:
        """The arrays that its file holds, by name."""
        return _named_arrays(self)

    @property
    def public_facts(self) -> Facts:
        """Its static fields, such as columns and bounds, as its file's header holds them."""
        facts = {}
        for field in dataclasses.fields(self):
            is_fact = field.metadata.get("static") and field.name not in _NOT_FACTS
            if is_fact and (value := getattr(self, field.name)) is not None:
                facts[field.name] = value.as_json() if hasattr(value, "as_json") else value
        return facts

    @property
    def is_batch(self) -> bool:
        """Whether it holds several draws from vmap, of which the guarantee covers one."""
        return False


_NOT_FACTS = ("family", "guarantee", "noise", "axes_of_one_draw")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OwnRelease(Release):
    """A release of your own type, with its guarantee. It has your release's attributes too.

    Attributes:
        value: What your mechanism returned.
        columns: The names and bounds of the table that it was fitted on, if any.
        family: The name of the family that made it, or "privacy".
        guarantee: None if it is not private.
        noise: How its noise was made: "exact", "floating-point", "unstated" or "seeded".
        axes_of_one_draw: Those of its first array, if known, so that draws from vmap are not saved.
    """

    value: Any
    columns: Any = static_field(None)
    _: dataclasses.KW_ONLY
    family: str = static_field(NO_FAMILY)  # type: ignore[misc]
    axes_of_one_draw: int | None = static_field(None)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "value" not in vars(self):
            raise AttributeError(name)
        return getattr(self.value, name)

    @property
    def saved_arrays(self) -> Arrays:
        """Each array under its place in the pytree, such as `slope` or `layers_0_weight`."""
        return _named_arrays(saved_part(self.value))

    @property
    def public_facts(self) -> Facts:
        """The columns, and the name of your type."""
        return super().public_facts | {"own": {"format": LAYOUT, "type": type(self.value).__name__}}

    @property
    def is_batch(self) -> bool:
        """Whether it is known to hold several draws from vmap."""
        return self.axes_of_one_draw not in (None, first_axes(self.value))


def first_axes(value: Any) -> int:
    """Return the number of axes of the first array that would be saved."""
    return np.ndim(next(iter(jax.tree.leaves(saved_part(value))), 0))


def is_flax_model(value: object) -> bool:
    """Say whether this is a Flax NNX model."""
    nnx = sys.modules.get("flax.nnx")  # it is slow to import, and its models need it imported
    return nnx is not None and isinstance(value, nnx.Module)


def saved_part(value: Any) -> Any:
    """Return a pytree as it is, and a Flax model's variables without its random streams."""
    if not is_flax_model(value):
        return value
    from flax import nnx

    return nnx.to_pure_dict(nnx.state(value, nnx.Not(nnx.RngState)))


def place_name(place: jax.tree_util.KeyPath) -> str:
    """Return the name in a file of the array at this place in a pytree."""
    return jax.tree_util.keystr(place, simple=True, separator="_")


def required_attribute(release: object, name: str) -> Any:
    """Return an attribute that a family asks of every release, such as `predict`."""
    if not hasattr(release, name):
        kind = type(getattr(release, "value", release)).__name__
        raise InputError(f"expected a release with `{name}`, got {kind}")
    return getattr(release, name)


def save(path: str | os.PathLike[str], release: Release) -> None:
    """Write a private release and its guarantee to a new safetensors file.

    The family's `load` reads it, or `privacy.load` if no family made it. A release from a seeded
    key is saved with no guarantee. The file names no folder, since a path may be private.

    Args:
        path: Where to write. An existing file is never replaced, since its budget is spent.
        release: One release of any family, or of `privacy.dpsgd`, with a guarantee.

    Raises:
        InputError: If the release has no guarantee, too large a δ, or several draws from vmap.
    """
    if not (isinstance(release, Release) and release.family):
        raise InputError(f"only a release can be saved, got {type(release).__name__}")
    if release.is_batch:
        raise InputError("these are several draws, and the guarantee covers one; save one release")
    if release.guarantee is None:
        raise InputError("this result has no privacy guarantee, so it cannot be saved as a release")
    if release.noise != SEEDED:
        check_delta(release.guarantee, size=1)  # the limit that holds however few the units are
    public = release.public_facts
    if "method" in public:  # FILE.py:function, without the folder
        public["method"] = public["method"].replace("\\", "/").rpartition("/")[2]
    header = {
        "format": FORMAT,
        "family": release.family,
        "guarantee": None if release.noise == SEEDED else as_json(release.guarantee),
        "noise": release.noise,
        "public": public,
    }
    content = safetensors.numpy.save(release.saved_arrays, {"dpjax": json.dumps(header)})
    write_new(as_path("path", path), content)
    _warn_if_seeded(path, release.noise, stacklevel=3)


def load(
    path: str | os.PathLike[str],
    family: str,
    restore: Callable[[Arrays, Facts], Release],
    *,
    into: Callable[..., Any] | None = None,
    read_columns: Callable[[Any], Any] = tuple,
) -> Any:
    """Read a family's release, and return it with its guarantee.

    Args:
        path: The safetensors file.
        family: The name that it must have been saved under.
        restore: Builds one of the family's own types from the arrays and the public facts.
        into: Builds a user's type from the arrays. A file names no code to run.
        read_columns: Builds `columns` from its JSON.
    """
    header = read_header(path)
    if header["family"] != family:
        raise InputError(f"{path} is a release of {header['family']}, not of {family}")
    with _reading(path) as file:
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        noise = header["noise"] if header["format"] > 1 else UNSTATED
        guarantee = None if noise == SEEDED else Guarantee(**header["guarantee"])
    _warn_if_seeded(path, noise, stacklevel=4)
    try:
        public = dict(header["public"])
        if any(
            public[name]["format"] > LAYOUT for name in public.keys() & {"own", "model", "slots"}
        ):
            raise InputError(f"{path} has a newer format; upgrade dpjax")
        if public.get("columns"):
            public["columns"] = read_columns(public["columns"])
        if "own" in public:
            value = _restore_own(path, public["own"]["type"], arrays, into)
            release: Release = OwnRelease(value, public.get("columns"), family=family)
        elif into is not None:
            raise InputError(f"{path} holds one of dpjax's own types; leave out into=")
        else:
            release = restore(arrays, public)
    except (KeyError, TypeError):
        raise InputError(f"{path} is damaged: it does not hold a release of {family}") from None
    return dataclasses.replace(release, guarantee=guarantee, noise=noise)


def read_header(path: str | os.PathLike[str]) -> Facts:
    """Return a release file's header, which has at least `family` and `public`."""
    with _reading(path) as file:
        header = json.loads((file.metadata() or {})["dpjax"])
        if header["format"] > FORMAT:
            raise InputError(f"{path} has the newer format {header['format']}; upgrade dpjax")
        return {name: header[name] for name in ("family", "public", *header)}


def on_device(arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Return the arrays of a file as JAX's."""
    return {name: jnp.asarray(array) for name, array in arrays.items()}


def _named_arrays(tree: object) -> Arrays:
    """Return a pytree's leaves, each named by its path, and refuse one that is not all numbers."""
    leaves = jax.tree.leaves_with_path(tree)
    arrays = {place_name(place): np.asarray(leaf, order="C") for place, leaf in leaves}
    if len(arrays) < len(leaves) or any(x.dtype.kind not in "biufV" for x in arrays.values()):
        raise InputError(f"a {type(tree).__name__} cannot be saved; make it a NamedTuple of arrays")
    return arrays


def _restore_own(
    path: str | os.PathLike[str], kind: str, arrays: Arrays, into: Callable[..., Any] | None
) -> Any:
    """Return a value of the user's type, which the file calls `kind`."""
    holds = f"{path} holds a {kind}, with the arrays {', '.join(arrays)}"
    if into is None:
        hint = ", or a Flax model of the same build" if kind == "Model" else ""
        raise InputError(f"{holds}; give into=, a type or function that takes them by name{hint}")
    try:
        return into(**on_device(arrays))
    except TypeError as error:
        raise InputError(f"{holds}, which into= does not take: {error}") from None


@contextlib.contextmanager
def _reading(path: str | os.PathLike[str]) -> Iterator[safetensors.safe_open]:
    """Open a release file, and turn a failure in the block into an `InputError`."""
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError):
        raise InputError(f"{path} is damaged or is not a dpjax release") from None


def _warn_if_seeded(path: str | os.PathLike[str], noise: str, stacklevel: int) -> None:
    if noise == SEEDED:
        warnings.warn(
            f"{path} has no guarantee: it was made with a seeded key, and whoever guesses the seed "
            "can remove its noise; publish only a release made with privacy.fresh_key()",
            stacklevel=stacklevel,
        )
