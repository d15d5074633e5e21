"""The config keys that NoisyHead's experiments share."""

import dataclasses
from collections.abc import Mapping

from dpjax import noisyhead, sweep
from dpjax.experiments.common import setup_of
from dpjax.noisyhead.prompts import detail_needed
from dpjax.privacy import Family


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(sweep.Config):
    """The keys that every NoisyHead experiment has."""

    method: str = "shrunk"
    epsilon: float = 1.0
    delta: float = 1e-5
    N: int | None = None
    L: int | None = None
    D: int | None = None
    # The options that have a column in the results. None leaves one to the method.
    T: int | None = None
    lam: float | None = None
    label_bound: float | None = None
    feature_bound: float | None = None
    radius: float | None = None
    step_size: float | None = None
    step_factor: float | None = None
    residual_bound: float | None = None
    gradient_bound: float | None = None
    layers: int | None = None
    heads: int | None = None
    attention: str | None = None
    batch_size: int | None = None
    adjacency: str | None = None
    options: str | None = None
    reads: str | None = None  # what is kept of each prompt; by default what the method asks for


def setup(
    config: Config,
    problem: noisyhead.Problem,
    family: Family = noisyhead.FAMILY,
    defaults: Mapping[str, object] | None = None,
) -> sweep.Setup:
    """Set up the point's method, with `defaults` for the options that the point leaves open."""
    mechanism = sweep.mechanism_for(family, config, problem, defaults=defaults)
    made = setup_of(family, config, mechanism, reads=detail_needed(mechanism, config.reads))
    # A method may fix what the point asked for, and the rows must say what ran.
    fixed = {k: v for k, v in made.derived.items() if None not in (v, getattr(config, k))}
    return dataclasses.replace(
        made, replaced={k: v for k, v in fixed.items() if v != getattr(config, k)}
    )
