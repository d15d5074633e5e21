"""From an experiment's YAML file and a user's settings to the grid that they ask for."""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dpjax import settings
from dpjax.errors import InputError, count, unknown
from dpjax.io.code import PACKAGE, PYTHON, is_users, provided
from dpjax.limits import host_memory
from dpjax.overrides import parse_values
from dpjax.privacy.family import ANY_OTHER, Family, Option, options_of
from dpjax.sweep.engine import ENGINE_KEYS, Engine, read_engine
from dpjax.sweep.experiment import RUN_KEYS, Config, Experiment, find_yaml, load_experiment

PREFIX = "options."  # of a setting that goes to the methods which have that option
AUTO = "derived"  # stands for a key's value where the user gave none
_SCALES = ("loglog", "semilogx", "semilogy", "linear")
_MOST_POINTS = 1_000_000
_ROW_BYTES = 100  # at the least, in a table of results
_ANY = Option(None, None, "")  # one that a method takes through **options


@dataclasses.dataclass(frozen=True)
class Plot:
    """One plot that an experiment's YAML file asks for."""

    x: str
    y: str
    by: str | None = None
    scale: str = "loglog"
    slopes: bool = True
    top: float | None = None
    claimed: dict[str, float] = dataclasses.field(default_factory=dict)  # slope, by method
    up_to_logs: bool = False  # the claimed slopes leave out logarithmic factors


@dataclasses.dataclass(frozen=True)
class Spec:
    """What an experiment's YAML file holds."""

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
    """Return a YAML file's content as a spec. `where` names the file in errors."""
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
        up_to_logs = settings.coerce("up_to_logs", plot.up_to_logs, bool)
        if up_to_logs and not claimed:
            raise InputError(f"{where}: up_to_logs qualifies a claimed slope, and there is none")
        plots.append(dataclasses.replace(plot, claimed=claimed, top=top, up_to_logs=up_to_logs))
    kinds = kinds | dict.fromkeys(metrics, (float, False))
    reference = []
    for entry in spec.reference:
        _check_names("key or metric", entry if isinstance(entry, dict) else [entry], kinds, where)
        reference.append({k: settings.coerce(k, v, *kinds[k]) for k, v in entry.items()})
    return dataclasses.replace(spec, plots=plots, reference=reference)


def _construct(kind: type, content: Any, where: str) -> Any:
    """Return the dataclass `kind` with these entries, and refuse any that it lacks."""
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


@dataclasses.dataclass
class Visit:
    """What one command has established so far. The rounds of a search share it."""

    code: str | None = None  # the hash that all of its points share
    has_fresh_caches: bool = False
    trusted: set[tuple[Path, str]] = dataclasses.field(default_factory=set)  # folder and point


@dataclasses.dataclass(frozen=True)
class Request:
    """A sweep as it was asked for: its experiment, its grid, and where it runs."""

    name: str
    config_dir: Path | None
    experiment: Experiment
    source: Path | str  # the experiment's Python file, or its name if it was passed as a value
    spec: Spec
    grid: dict[str, list[Any]]
    vary: dict[str, list[Any]]
    trials: int
    out: Path
    engine: Engine
    given: frozenset[str] = frozenset()  # the keys that the user set
    search: str | None = None  # tune or solve, whose folders hold nothing else
    quick: bool = False
    visit: Visit = dataclasses.field(default_factory=Visit)

    @property
    def is_users_experiment(self) -> bool:
        return isinstance(self.source, str) or not self.source.is_relative_to(PACKAGE)

    def cells(self) -> Iterator[dict[str, Any]]:
        """Yield each combination of the grid's values, with each key of `vary` in turn."""
        blocks = [self.grid | {key: values} for key, values in self.vary.items()] or [self.grid]
        size = sum(math.prod(map(len, block.values())) for block in blocks)
        if size > _MOST_POINTS:
            raise InputError(f"the grid has {size:,} points, and the most is {_MOST_POINTS:,}")
        if (rows := size * self.trials) * _ROW_BYTES > host_memory():
            raise InputError(f"no memory here could hold {rows:,} rows; lower trials or the grid")
        for block in blocks:
            for values in itertools.product(*block.values()):
                yield dict(zip(block, values, strict=True))

    def configs(self, cells: Iterable[Mapping[str, Any]] | None = None) -> Iterator[Config]:
        """Yield a config for each of these cells, by default the grid's."""
        config, family = self.experiment.config, self.experiment.family
        usual = settings.defaults(config)
        settle = settler(family, self.experiment.method_key, usual) if family else dict
        for cell in self.cells() if cells is None else cells:
            yield settings.build(config, settle(cell))

    def without(self, keys: Collection[str]) -> "Request":
        """Return the request without these keys, which a search sets itself."""
        grid, vary = ({k: v for k, v in d.items() if k not in keys} for d in (self.grid, self.vary))
        return dataclasses.replace(self, grid=grid, vary=vary)

    def methods(self) -> list[str]:
        """Return the names of the methods that it compares."""
        key = self.experiment.method_key
        named = [*self.grid.get(key, []), *self.vary.get(key, [])]
        usual = settings.defaults(self.experiment.config).get(key)
        return [str(method) for method in dict.fromkeys(named or [usual]) if method is not None]


def read_request(asked: Sequence[str] | Mapping[str, Any], config_dir: Path | None) -> Request:
    """Return the sweep that these `key=value` words, or settings from Python, ask for."""
    given = asked if isinstance(asked, Mapping) else settings.split_arguments(asked)
    if "experiment" not in given:
        misspelt = "".join(f" (not {key}=)" for key in given if key.lower().startswith("exp"))
        raise InputError(f"missing experiment=NAME{misspelt}; dpjax list shows the names")
    name = where = given["experiment"]
    if is_value := provided(name) is not None:
        engine, _, rest = read_engine(given, config_dir)
        content = {"module": name}
    else:
        where = str(find_yaml(name, config_dir))
        engine, content, rest = read_engine(given, config_dir, name)
    del rest["experiment"]
    spec = read_spec({"module": name} | content, where)
    experiment, source = load_experiment(str(spec.module), config_dir)
    spec = check_spec(spec, experiment, where)
    if is_value:
        name = name.removeprefix(PYTHON)
    return build_request(name, config_dir, experiment, source, spec, engine, rest)


def build_request(
    name: str,
    config_dir: Path | None,
    experiment: Experiment,
    source: Path | str,
    spec: Spec,
    engine: Engine,
    given: dict[str, Any],
) -> Request:
    """Return the request for the spec's grid, changed by the settings that were given."""
    named = frozenset(_as_method(given, experiment))
    out = settings.coerce("out", given.pop("out", f"runs/{name}"), Path)
    quick = settings.coerce("quick", given.pop("quick", False), bool)
    given, family = _as_method(given, experiment), experiment.family
    texts = {key: given.pop(key) for key in list(given) if family and is_option(key)}
    changes = _lists(spec.quick if quick else {}) | _parse_settings(given, experiment)
    trials, *more = changes.pop("trials", [spec.trials])
    if more:
        raise InputError("trials takes one value; a larger one later adds the missing trials")
    trials = count("trials", settings.coerce("trials", trials, int))
    if trials >= 2**31:
        raise InputError(f"trials must be below 2^31, got {trials}")

    grid, vary = _lists(spec.grid), _lists(spec.vary)
    request = Request(name, config_dir, experiment, source, spec, grid, vary, trials, out, engine)

    def change(key: str, values: list[Any]) -> None:
        if key in vary and len(values) > 1:
            vary[key] = values
        else:
            grid[key] = values
            vary.pop(key, None)

    for key, values in changes.items():
        change(key, values)
    if family:
        for key, text in texts.items():
            change(key, parse_option(family, request.methods(), key, text))
        if experiment.method_key not in given:  # a choice of methods may leave the file's unread
            for key in filter(is_option, [*grid, *vary]):
                family.check_option(key.removeprefix(PREFIX), request.methods())
        for key in given:
            if key in family.options and key not in experiment.data_keys:
                _check_shared_option(family, key, request.methods())
    return dataclasses.replace(request, given=named, quick=quick)


def _parse_settings(given: Mapping[str, Any], experiment: Experiment) -> dict[str, list[Any]]:
    """Return the values that each setting lists, and refuse a key that is not known."""
    kinds = config_keys(experiment) | {"trials": (int, False)}
    for key in given:
        if key not in kinds:
            raise unknown("key", key, [*kinds, *RUN_KEYS, *ENGINE_KEYS])
    return {key: parse_values(key, text, kinds[key][0]) for key, text in given.items()}


def config_keys(experiment: Experiment) -> dict[str, tuple[type, bool]]:
    """Return the type of each key that a user sets, and whether it may be None."""
    kinds = settings.field_types(experiment.config)
    return {k: kind for k, kind in kinds.items() if k != "options" or not experiment.family}


def _as_method(given: dict[str, Any], experiment: Experiment) -> dict[str, Any]:
    """Rename `method=` to the experiment's own key for a family's method, if it has another."""
    if (key := experiment.method_key) == "method" or "method" not in given:
        return given
    names = map(str, parse_values("method", given["method"], str))
    if "method" in config_keys(experiment) and not any(map(is_users, names)):
        return given
    if key in given:
        raise InputError(f"here method={given['method']} means {key}=; give them in one list")
    return {key if name == "method" else name: text for name, text in given.items()}


def _check_shared_option(family: Family, key: str, methods: Sequence[str]) -> None:
    """Refuse a key such as `lam` that would reach none of the chosen methods."""
    family.check_option(key, methods)
    if not any(key in options_of(family.method(method)) for method in methods):
        raise InputError(f"a method with **options gets {key} only as {PREFIX}{key}=")


def _lists(entries: Mapping[str, Any]) -> dict[str, list[Any]]:
    for key, value in entries.items():
        if value == []:
            raise InputError(f"the grid lists no values for {key}")
    return {key: value if isinstance(value, list) else [value] for key, value in entries.items()}


def is_option(key: str) -> bool:
    return key.startswith(PREFIX)


def parse_option(family: Family, methods: Iterable[str], key: str, text: Any) -> list[Any]:
    """Return the values that `text` lists. Each method gives them its own type later."""
    name, methods = key.removeprefix(PREFIX), list(methods)
    family.check_option(name, methods)
    declared = (options_of(family.method(method)) for method in methods)
    kinds = {own.get(name, _ANY).kind for own in declared if own.keys() & {name, ANY_OTHER}}
    return parse_values(key, text, str if kinds == {str} else float)


def settler(
    family: Family, method_key: str, usual: Mapping[str, Any]
) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """Return a function from a grid's values to a config's, whose `options` is JSON."""
    reads_of = functools.cache(lambda method: options_of(family.method(method)))

    def settle(values: Mapping[str, Any]) -> dict[str, Any]:
        plain = {key: value for key, value in values.items() if not is_option(key)}
        if (method := plain.get(method_key, usual.get(method_key))) is None:
            return plain
        reads = reads_of(method := str(method))
        own = {} if method in family.methods else _stated(reads, plain, family.options)
        for key in filter(is_option, values):
            name = key.removeprefix(PREFIX)
            if reads.keys() & {name, ANY_OTHER}:
                own[name] = values[key]
        typed = {name: _typed(name, value, reads.get(name, _ANY)) for name, value in own.items()}
        # One of ours derives what it is not given, so None there is the same point as no option.
        kept = {k: v for k, v in typed.items() if v is not None or reads.get(k, _ANY).has_default}
        return plain | {"options": json.dumps(kept, sort_keys=True) if kept else None}

    return settle


def _stated(
    reads: Mapping[str, Option], given: Mapping[str, Any], shared: Collection[str]
) -> dict[str, Any]:
    """Return a user's defaults, for the rows. A key of the grid with the same name comes first."""
    stated = {k: o.default for k, o in reads.items() if type(o.default) in (bool, int, float, str)}
    for name in stated.keys() & given.keys() & set(shared):
        if given[name] is not None and reads[name].suits(given[name]):
            stated[name] = given[name]
    return stated


def _typed(name: str, value: Any, option: Option) -> Any:
    kind = option.kind
    if kind is None and type(option.default) is int and isinstance(value, float):
        return int(value) if value.is_integer() else value
    return value if kind is None else settings.coerce(PREFIX + name, value, kind, optional=True)
