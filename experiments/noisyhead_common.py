"""The config keys that NoisyHead's experiments share."""

import dataclasses
from typing import Any

from dpjax import sweep
from dpjax.noisyhead.methods import OPTIONS


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `noisyhead.mechanism`. None leaves one to the method."""

    T: int | None = None
    lam: float | None = None
    label_bound: float | None = None
    feature_bound: float | None = None
    radius: float | None = None
    step_size: float | None = None
    step_factor: float | None = None
    residual_bound: float | None = None
    gradient_bound: float | None = None

    def options(self) -> dict[str, Any]:
        """Those that were given."""
        return {name: value for name in OPTIONS if (value := getattr(self, name)) is not None}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Budget:
    method: str = "noisyhead"
    epsilon: float = 1.0
    delta: float = 1e-5


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shape:
    N: int | None = None
    L: int | None = None
    D: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(sweep.Config, Options, Shape, Budget):
    """Every NoisyHead experiment's keys. The fields come in reverse order of the bases."""
