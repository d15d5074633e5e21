"""Loading a release."""

import os
import warnings
from collections.abc import Callable
from typing import Any

from dpjax.attention.methods.sketch import Sketch
from dpjax.attention.methods.trees import Trees
from dpjax.attention.short import Slots
from dpjax.attention.spec import Spec
from dpjax.privacy.release import FLOATS, Arrays, Facts, Release, on_device
from dpjax.privacy.release import load as load_release


def load(path: str | os.PathLike[str], *, into: Callable[..., Any] | None = None) -> Any:
    """Read the release that `save` or `dpjax release attention` wrote.

    Args:
        path: The safetensors file.
        into: Only for a release of your own type: that type, or a function that takes the saved
            arrays by name.

    Returns:
        The release for `attend`, with its guarantee. It is an `OwnRelease` if `into` is given.
    """
    release = load_release(path, Sketch.family, _restore, into=into)
    if isinstance(release, Trees) and release.noise == FLOATS:
        warnings.warn(
            f"{path} has truncated Laplace noise drawn in floats, whose real delta can be far "
            "above the one that it states (7e-5 for 1e-6); a new release has exact noise",
            stacklevel=2,
        )
    return release


def _restore(arrays: Arrays, public: Facts) -> Release:
    """Return the slots, trees or sketch that a file holds."""
    kind = Slots if "slots" in public else Trees if "nodes" in arrays else Sketch
    facts = {name: value for name, value in public.items() if name != "slots"}
    facts |= {name: tuple(facts[name]) for name in facts.keys() & {"labels", "text"}}
    facts["spec"] = Spec.from_json(facts["spec"])
    return kind(**on_device(arrays), **facts)
