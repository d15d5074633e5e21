"""Defining an experiment, and finding one: ours, or those in a user's folder."""

import dataclasses
import importlib
import json
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dpjax.errors import InputError, unknown
from dpjax.io.code import PACKAGE, import_file, provided
from dpjax.limits import check_yaml

if TYPE_CHECKING:
    from dpjax.privacy import Family, Guarantee, Mechanism

RUN_KEYS = ("experiment", "trials", "out", "quick")
ROW_KEYS = ("trial", "epsilon_certified")

CONF = PACKAGE / "conf"
OUR_EXPERIMENTS = "dpjax.experiments"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of one point of a sweep. Subclass it as a frozen, keyword-only dataclass.

    A field is an int, float, bool, str or Path, or None where it is derived. A Path is an input
    file, and its contents identify the point.

    Attributes:
        seed: Of the trials' random keys.
    """

    seed: int = 0


@dataclasses.dataclass(frozen=True)
class Setup:
    """What `Experiment.prepare` works out for a point, on the host.

    Attributes:
        args: The trial's third argument, any pytree. Its numbers and arrays are traced, so points
            that differ only in them share compiled code. Its strings are static.
        guarantee: What the trial's mechanism promises, or None.
        derived: The values in use for keys that the config left None. Other keys keep theirs.
        folders: Keys whose text may name a folder, such as a model's. Where it does, the files at
            its top identify the point, as an input file does.
        replaced: Values that take the place of given ones, so that settings which make no
            difference give one point.
    """

    args: Any
    guarantee: "Guarantee | None" = None
    derived: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    folders: Sequence[str] = ()
    replaced: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Workspace:
    """A folder and a log, for a long trial that saves its own progress.

    Attributes:
        folder: This trial's alone. It is kept, so a trial that was killed finds its files again.
        log: Takes a dict of numbers, and adds a step to the trial's live curves in W&B.
    """

    folder: Path
    log: Callable[[Mapping[str, float]], None]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Experiment:
    """What a sweep runs: a config, and pure functions for the stages of a trial.

    An experiment's Python file names one `experiment`.

    Attributes:
        config: A subclass of `Config`.
        metrics: The names of the scalars that a trial may return.
        trial: `(key, data, args) -> dict` of metrics, and of arrays under any other name.
        prepare: `config -> Setup`. Without it `args` is the config, and each point compiles.
        data: `(key, config) -> pytree`, drawn once a trial for all points that agree on
            `data_keys`. Its config has those keys only.
        data_keys: The keys that `data` and `load` read.
        load: `config -> pytree` of arrays, on the host. It becomes `data`'s third argument.
        summary: `results -> dict` from a title to a DataFrame, a matplotlib Figure or text.
        jit: False runs the stages one trial at a time, as plain Python.
        array_trials: Keep the arrays of this many trials only. None keeps all.
        workspace: Give the trial a `Workspace` as its fourth argument. It needs `jit=False`.
        family: Whose methods it compares. `options.NAME=` then sets their options, and the config
            needs the fields `method: str` and `options: str | None = None`.
        method_key: The field that names the method, if it is not `method`.

    Examples:
        >>> import dataclasses
        >>> from dpjax import privacy, sweep
        >>> @dataclasses.dataclass(frozen=True, kw_only=True)
        ... class Config(sweep.Config):
        ...     epsilon: float = 1.0
        >>> def prepare(config):
        ...     std, guarantee = privacy.calibrate(1.0, config.epsilon, 1e-5, unit="row")
        ...     return sweep.Setup(std, guarantee)
        >>> def trial(key, data, std):
        ...     return {"error": privacy.add_gaussian_noise(key, 0.0, std) ** 2}
        >>> experiment = sweep.Experiment(
        ...     config=Config, metrics=["error"], prepare=prepare, trial=trial
        ... )
        >>> print(experiment.prepare(Config(epsilon=2)).guarantee)
        (epsilon=2, delta=1e-05)-DP per row, replace-one
    """

    config: type[Config]
    metrics: Sequence[str]
    trial: Callable[..., Mapping[str, Any]]
    prepare: Callable[[Any], Setup] | None = None
    data: Callable[..., Any] | None = None
    data_keys: Sequence[str] = ()
    load: Callable[[Any], Any] | None = None
    summary: Callable[[Any], Mapping[str, Any]] | None = None
    jit: bool = True
    array_trials: int | None = None
    workspace: bool = False
    family: "Family | None" = None
    method_key: str = "method"

    def __post_init__(self) -> None:
        if not (isinstance(self.config, type) and issubclass(self.config, Config)):
            raise InputError("an experiment's config must be a subclass of dpjax.sweep.Config")
        if "__dataclass_fields__" not in vars(self.config):
            raise InputError(f"{self.config.__name__} needs @dataclass(frozen=True, kw_only=True)")
        if isinstance(self.metrics, str) or not self.metrics:
            raise InputError("an experiment's metrics must be a list of at least one name")
        if self.load and not self.data:
            raise InputError("an experiment's load feeds its data stage, which is missing")
        if self.workspace and self.jit:
            raise InputError("an experiment with a workspace needs jit=False")
        keys = [field.name for field in dataclasses.fields(self.config)]
        for key in self.data_keys:
            if key not in keys:
                raise unknown("data key", key, keys)
        if self.family and not {self.method_key, "options"} <= set(keys):
            raise InputError(
                f"with a family, {self.config.__name__} needs the fields "
                f"{self.method_key}: str and options: str | None = None"
            )
        names = [*keys, *self.metrics, *RUN_KEYS, *ROW_KEYS]
        if taken := [name for name in names if names.count(name) > 1]:
            raise InputError(f"the name {taken[0]!r} is taken; rename that key or metric")


def mechanism_for(
    family: "Family",
    config: Any,
    problem: Any,
    method: str | None = None,
    *,
    defaults: Mapping[str, Any] | None = None,
) -> "Mechanism":
    """Calibrate a point's method with the point's options. Call it in `prepare`.

    A key of the config that is also an option of the family's methods, such as `lam`, goes to the
    methods that have it. `options.NAME` comes before it.

    Args:
        family: The experiment's.
        config: The point.
        problem: The public facts, as the family's `problem`.
        method: The method's name; by default `config.method`.
        defaults: The experiment's own choice of options, where the point leaves them open. A
            method gets those that it has.

    Returns:
        The mechanism.

    Examples:
        >>> import dataclasses
        >>> from dpjax import noisyhead, sweep
        >>> @dataclasses.dataclass(frozen=True, kw_only=True)
        ... class Config(sweep.Config):
        ...     method: str = "noisyhead"
        ...     options: str | None = None
        ...     lam: float | None = None
        >>> problem = noisyhead.Problem(N=1000, L=10, D=2, epsilon=1, delta=1e-5)
        >>> sweep.mechanism_for(noisyhead.FAMILY, Config(lam=0.5), problem).settings["lam"]
        0.5
    """
    from dpjax.privacy.family import options_for  # listing experiments must not load JAX
    from dpjax.privacy.sampling import ADD_REMOVE

    method = method or config.method
    keys = {key: v for key in family.options if (v := getattr(config, key, None)) is not None}
    shared = options_for(family.method(method), {**(defaults or {}), **keys})
    made = family.build(method, problem, **shared | own_options(config))
    # Or its row would claim an adjacency that its guarantee does not have.
    stated = made.guarantee.adjacency if made.guarantee else ADD_REMOVE
    if keys.get("adjacency") == ADD_REMOVE and stated != ADD_REMOVE:
        raise InputError(f"{method} does not offer adjacency={ADD_REMOVE}")
    return made


def own_options(config: Any) -> dict[str, Any]:
    """Return the options that `options.NAME=` gave this point's method."""
    pairs = json.loads(config.options or "{}").items()
    return {name: tuple(value) if isinstance(value, list) else value for name, value in pairs}


def experiment_files(config_dir: Path | None) -> dict[str, Path]:
    """Return each experiment's YAML file, by name."""
    found = {path.stem: path for path in sorted(CONF.glob("experiment/*.yaml"))}
    if config_dir is not None:
        for path in sorted(config_dir.glob("experiment/*.yaml")):
            if found.setdefault(path.stem, path) != path:
                raise InputError(f"{path} has the name of a built-in experiment; rename it")
    return found


def find_yaml(name: str, config_dir: Path | None) -> Path:
    """Return the YAML file of the named experiment."""
    files = experiment_files(config_dir)
    if name not in files:
        error = unknown("experiment", name, files)
        raise InputError(f"{error} (your own is experiment/NAME.yaml, under --config-dir)")
    check_yaml(str(files[name]), files[name].read_bytes())
    return files[name]


def load_experiment(module: str, config_dir: Path | None) -> tuple[Experiment, Path | str]:
    """Return the experiment that `module` names and its file, or a passed one and its name.

    `module` is a user's file without its .py, or the name of one of our experiments or claims.
    """
    if passed := provided(module):
        return passed.value, module
    folders = [config_dir / sub for sub in ("", "experiment", "experiments")] if config_dir else []
    for path in (folder.absolute() / f"{module}.py" for folder in folders):
        if path.is_file():
            experiment = getattr(import_file(path), "experiment", None)
            if not isinstance(experiment, Experiment):
                raise InputError(f"{path} must define experiment = dpjax.sweep.Experiment(...)")
            return experiment, path
    ours = importlib.import_module(OUR_EXPERIMENTS)
    if module in ours.CLAIMS:
        claim, path = load_ours(ours.CLAIMS[module])
        return claim.experiment, path
    if module not in ours.EXPERIMENTS:
        raise InputError(f"cannot find the experiment's code, {module}.py; give its --config-dir")
    return load_ours(ours.EXPERIMENTS[module])


def load_ours(place: str) -> tuple[Any, Path]:
    """Return the value at `module:name` in our experiments' package, and its file."""
    file = place.partition(":")[0].replace(".", "/")
    value = pkgutil.resolve_name(f"{OUR_EXPERIMENTS}.{place}")
    return value, PACKAGE / "experiments" / f"{file}.py"
