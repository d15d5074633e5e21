"""Saving and loading a release."""

import dataclasses
import os
import warnings
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from dpjax.attention.domains import Box, as_domain
from dpjax.attention.methods.sketch import Sketch
from dpjax.attention.methods.trees import Trees
from dpjax.attention.short import Slots
from dpjax.attention.spec import Spec
from dpjax.errors import InputError
from dpjax.privacy.mechanism import FLOATS
from dpjax.privacy.own import OwnRelease, read_own, write_own
from dpjax.privacy.storage import read_release, write_release

_FAMILY = "attention"
_DOMAINS = ("keys", "values", "queries")
_ARRAYS = ("sums", "rows", "nodes", "K", "V")
_NAMES = ("columns", "labels", "text")
_SLOTS_FORMAT = 1


def save(path: str | os.PathLike[str], release: Sketch | Trees | Slots | OwnRelease) -> None:
    """Write a private release and its guarantee to a new safetensors file.

    Args:
        path: Where to write. An existing file is never replaced.
        release: One release of K and V, with a guarantee.

    Raises:
        InputError: If the release has no guarantee, or holds several draws from vmap.
    """
    if isinstance(release, OwnRelease):
        return write_own(path, _FAMILY, release, **_named(release))
    if not isinstance(release, (Sketch, Trees, Slots)):
        raise InputError(f"only a release of K and V can be saved, got {type(release).__name__}")
    axes = {"causal": 1}.get(getattr(release, "layout", ""), 0)
    if release.rows.ndim > axes:
        raise InputError("these are several draws, and the guarantee covers one; save one release")
    spec = dict(vars(release.spec))
    for name in _DOMAINS:
        spec[name] = (
            [spec[name].low, spec[name].high] if isinstance(spec[name], Box) else spec[name].radius
        )
    arrays = {name: x for name, x in vars(release).items() if name in _ARRAYS}
    public: dict[str, Any] = {"spec": spec} | _named(release)
    if isinstance(release, Slots):
        public["slots"] = {"format": _SLOTS_FORMAT}
    elif isinstance(release, Trees):
        public["cells"] = release.cells
    else:
        public["layout"] = release.layout
    write_release(path, _FAMILY, arrays, release, public)


def load(path: str | os.PathLike[str], *, into: Callable[..., Any] | None = None) -> Any:
    """Read the release that `save` or `dpjax release attention` wrote.

    Args:
        path: The safetensors file.
        into: Only for a release of your own type: that type, or a function that takes the saved
            arrays by name.

    Returns:
        The release for `attend`, with its guarantee. It is an `OwnRelease` if `into` is given.
    """
    arrays, stamp, public = read_release(path, _FAMILY)
    try:
        names: dict[str, Any] = {x: tuple(public.pop(x)) for x in _NAMES if x in public}
        if (own := read_own(path, into, arrays, stamp, public)) is not None:
            return dataclasses.replace(own, **names)
        saved = public.pop("spec")
        spec = Spec(**saved | {name: as_domain(name, saved[name]) for name in _DOMAINS})
        tensors = {name: jnp.asarray(array) for name, array in arrays.items()}
        kind: Any = Trees if "nodes" in arrays else Sketch
        if kind is Trees and stamp["noise"] == FLOATS:
            warnings.warn(
                f"{path} has truncated Laplace noise drawn in floats, whose real delta can be far "
                "above the one that it states (7e-5 for 1e-6); a new release has exact noise",
                stacklevel=2,
            )
        if "slots" in public:
            if public.pop("slots")["format"] > _SLOTS_FORMAT:
                raise InputError(f"{path} has a newer format; upgrade dpjax")
            kind = Slots
        return kind(**tensors, **public, spec=spec, **names, **stamp)
    except (KeyError, TypeError):
        raise InputError(f"{path} is damaged: it does not hold an attention release") from None


def _named(release: Any) -> dict[str, Any]:
    return {name: value for name in _NAMES if (value := vars(release).get(name))}
