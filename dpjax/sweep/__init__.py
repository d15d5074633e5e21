"""Sweeps: define an experiment, run it, tune it, and compare its results."""

import importlib
from typing import TYPE_CHECKING, Any

from dpjax.sweep.experiment import Config, Experiment, Setup, Workspace, mechanism_for

if TYPE_CHECKING:
    from dpjax.sweep.api import compare, load, run, solve, tune
    from dpjax.sweep.comparison import Comparison
    from dpjax.sweep.results import Results

__all__ = [
    "Comparison",
    "Config",
    "Experiment",
    "Results",
    "Setup",
    "Workspace",
    "compare",
    "load",
    "mechanism_for",
    "run",
    "solve",
    "tune",
]


def __getattr__(name: str) -> Any:
    """Import the functions on first use, since defining an experiment needs no Hydra or pandas."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("dpjax.sweep.api"), name)


def __dir__() -> list[str]:
    return __all__
