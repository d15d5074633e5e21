"""An experiment's YAML file: its grid, and what its report draws."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from dpjax import settings
from dpjax.errors import InputError, unknown
from dpjax.sweep.define.experiment import Experiment
from dpjax.sweep.define.options import is_option

AUTO = "derived"  # stands for a key's value where the user gave none
_SCALES = ("loglog", "semilogx", "semilogy", "linear")


@dataclasses.dataclass(frozen=True)
class Plot:
    x: str
    y: str
    by: str | None = None
    scale: str = "loglog"
    slopes: bool = True
    top: float | None = None
    claimed: dict[str, float] = dataclasses.field(default_factory=dict)  # slope, by method


@dataclasses.dataclass(frozen=True)
class Spec:
    description: str = ""
    notes: str = ""
    module: str | None = None
    trials: Any = 100
    grid: dict[str, Any] = dataclasses.field(default_factory=dict)
    vary: dict[str, Any] = dataclasses.field(default_factory=dict)
    quick: dict[str, Any] = dataclasses.field(default_factory=dict)
    baselines: list[str] = dataclasses.field(default_factory=list)
    plots: list[Plot] = dataclasses.field(default_factory=list)
    reference: list[dict[str, Any]] = dataclasses.field(default_factory=list)


def read_spec(content: Mapping[str, Any], where: str) -> Spec:
    spec = _construct(Spec, content, where)
    return dataclasses.replace(spec, plots=[_construct(Plot, plot, where) for plot in spec.plots])


def check_spec(spec: Spec, experiment: Experiment, where: str) -> Spec:
    """Refuse a name that the experiment lacks, and return the spec with its numbers typed."""
    kinds, metrics = settings.field_types(experiment.config), list(experiment.metrics)
    keys = list(kinds)
    if experiment.family:  # which options there are depends on the methods that are chosen
        named = [*spec.grid, *spec.vary, *spec.quick, *(k for p in spec.plots for k in (p.x, p.by))]
        keys = [k for k in keys if k != "options"] + [*filter(is_option, map(str, named))]
    _check_names("key", [*spec.grid, *spec.vary], keys, where)
    _check_names("key", spec.quick, [*keys, "trials"], where)
    plots = []
    for plot in spec.plots:
        _check_names("key", [plot.x, plot.by or plot.x], keys, where)
        _check_names("metric", [plot.y], metrics, where)
        _check_names("scale", [plot.scale], _SCALES, where)
        claimed = {name: settings.coerce("claimed", s, float) for name, s in plot.claimed.items()}
        top = settings.coerce("top", plot.top, float, optional=True)
        plots.append(dataclasses.replace(plot, claimed=claimed, top=top))
    kinds = kinds | dict.fromkeys(metrics, (float, False))
    reference = []
    for entry in spec.reference:
        _check_names("key or metric", entry if isinstance(entry, dict) else [entry], kinds, where)
        reference.append({k: settings.coerce(k, v, *kinds[k]) for k, v in entry.items()})
    return dataclasses.replace(spec, plots=plots, reference=reference)


def _construct(kind: type, content: Any, where: str) -> Any:
    if not isinstance(content, Mapping):
        raise InputError(f"{where}: expected entries like key: value, got {content!r}")
    fields = {field.name: field for field in dataclasses.fields(kind)}
    _check_names("entry", content, fields, where)
    given = {name: value for name, value in content.items() if value is not None}
    for name, field in fields.items():
        container = field.default_factory
        if isinstance(container, type):
            if not isinstance(given.get(name, container()), container):
                raise InputError(f"{where}: {name} must be a {container.__name__}")
        elif name not in given and field.default is dataclasses.MISSING:
            raise InputError(f"{where}: {content} lacks {name}")
    return kind(**given)


def _check_names(kind: str, names: Iterable[str], known: Iterable[str], where: str) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            raise unknown(kind, name, known, where)
