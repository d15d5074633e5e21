"""Hydra's and W&B's settings: where a sweep runs, and where it is kept and tracked."""

import contextlib
import copy
import dataclasses
import importlib.util
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException
from hydra.version import VersionBase
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dpjax import settings
from dpjax.errors import InputError, count, unknown
from dpjax.sweep.experiment import CONF

WANDB_KEYS = ("wandb.mode", "wandb.project", "wandb.entity", "wandb.name")
_TASKS = "launch.tasks"
ENGINE_KEYS = (*WANDB_KEYS, _TASKS, "hydra/launcher")
_WANDB_MODES = ("offline", "online", "disabled")
_OLD_MODES = {"dryrun": "offline", "run": "online"}
_FOLDERS = ("out", "hydra.run.dir", "hydra.sweep.dir")
_PARAMS = "hydra.sweeper.params."
_OBEYED = ("hydra/launcher", "hydra.launcher", "hydra/sweeper", "hydra.sweeper", "hydra.searchpath")
_LAUNCHERS_OWN = ("hydra.job.name", "hydra.job.env_")
_TRUE_ANYWAY = {
    "hydra.mode": ("run", "multirun"),
    "hydra.job.chdir": ("false",),
    "hydra.verbose": ("false",),
    "hydra.output_subdir": ("null",),
    "hydra.launcher.backend": ("loky", "null"),
    "hydra.launcher.prefer": ("processes",),
    "hydra/job_logging": ("none", "disabled"),
    "hydra/hydra_logging": ("none", "disabled"),
}
_SEARCH_KEYS = ("metric", "direction", "n_trials", "sampler")
LOGS = "LAUNCH_FOLDER"  # stands in a launcher's settings for the folder that each launch gets


@dataclasses.dataclass(frozen=True)
class Engine:
    """Where a sweep runs and is tracked, as Hydra composed it."""

    launcher: dict[str, Any]  # hydra.launcher
    sweeper: dict[str, Any]  # hydra.sweeper, with only the names of its params
    variables: dict[str, str]  # for a launcher's tasks, from hydra.job.env_set and env_copy
    tasks: int | None  # that a launcher gets
    wandb: dict[str, Any]
    wandb_mode_is_typed: bool  # and not inherited from a variable or a config file

    def wandb_options(self, has_users_data: bool) -> dict[str, Any]:
        """Return W&B's settings. Statistics of a user's data go online only if they typed that."""
        if has_users_data and self.wandb["mode"] == "online" and not self.wandb_mode_is_typed:
            return self.wandb | {"mode": "offline"}
        return self.wandb

    @property
    def search(self) -> dict[str, Any] | None:
        """Return what hydra/sweeper=optuna sets, or None for the basic sweeper."""
        return self.sweeper if self.sweeper.get("_target_") == "dpjax.sweep.tune" else None

    @property
    def kind(self) -> str:
        """Return the kind of launcher: basic, joblib, local or slurm."""
        return str(self.launcher["_target_"]).rpartition(".")[2].removesuffix("Launcher").lower()

    @property
    def in_process(self) -> bool:
        return self.kind == "basic"


def read_engine(
    given: Mapping[str, Any], config_dir: Path | None, name: str | None = None
) -> tuple[Engine, Any, dict[str, Any]]:
    """Return the engine, the named experiment's YAML, and the settings that neither took.

    Values are text as typed, or lists from Python. `given` may keep Hydra's `+` before a key.
    """
    overrides = ["~experiment" if name is None else f"experiment={_quoted(name)}"]
    rest, params = {}, {}
    for typed, value in given.items():
        if (key := typed.lstrip("+")).startswith(_PARAMS):  # Hydra cannot compose a list there
            params[key.removeprefix(_PARAMS)] = value
        elif key.startswith(("hydra/", "hydra.")) and key not in _FOLDERS:
            overrides.append(f"{typed}={value}")
        else:
            rest[key] = value
    if config_dir is not None:
        if any(word.lstrip("+").startswith("hydra.searchpath") for word in overrides):
            raise InputError("--config-dir sets hydra.searchpath; give one of them")
        overrides.append(f"hydra.searchpath=[{_quoted(f'file://{config_dir.absolute()}')}]")
    try:
        config, rest = _compose(overrides), _with_one_folder(_interpolated(rest))
    except InputError:
        raise
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError) as error:
        message = " ".join(str(error).split("Config search path:")[0].split())
        if "submitit" in message and not importlib.util.find_spec("submitit"):
            message = "the Slurm launchers need dpjax's extra: pip install '.[slurm]'"
        raise InputError(f"cannot read the config: {message}") from None
    params = dict(_flat(config["sweeper"].get("params") or {})) | params
    for key in params:
        if key in rest:
            raise InputError(f"{key} is given twice, also as {_PARAMS}{key}")
    tasks = settings.coerce(_TASKS, rest.pop(_TASKS, config["tasks"]), int, optional=True)
    engine = Engine(
        launcher=config["launcher"],
        sweeper=config["sweeper"] | {"params": list(params)},
        variables={name: str(value) for name, value in config["variables"].items()},
        tasks=tasks if tasks is None else count(_TASKS, tasks),
        wandb_mode_is_typed=bool(rest.get("wandb.mode")),
        wandb={key: _tracking(key, rest, usual) for key, usual in config["wandb"].items()},
    )
    _check_sweeper(engine)
    _check_overrides(engine, overrides[1:])
    return engine, config["experiment"], rest | params


def _compose(overrides: Sequence[str]) -> dict[str, Any]:
    """Have Hydra compose the config, and return the parts that dpjax reads, as plain values."""
    with (
        _callers_hydra_aside(),
        hydra.initialize_config_dir(str(CONF), "dpjax", version_base="1.3"),
    ):
        config = hydra.compose("config", list(overrides), return_hydra_config=True)
    config.hydra.sweep.dir = LOGS
    parts = {
        "experiment": config.get("experiment"),
        "wandb": config.wandb,
        "tasks": config.launch.tasks,
        "launcher": config.hydra.launcher,
        "sweeper": config.hydra.sweeper,
        "variables": config.hydra.job.env_set,
    }
    return {
        name: OmegaConf.to_container(part, resolve=True) if OmegaConf.is_config(part) else part
        for name, part in parts.items()
    }


@contextlib.contextmanager
def _callers_hydra_aside() -> Iterator[None]:
    """Keep Hydra's global state as it was, since the caller may be a Hydra program."""
    theirs, version = GlobalHydra.instance(), VersionBase.instance()
    job_name = JobRuntime.instance().get("name")
    GlobalHydra.set_instance(copy.copy(theirs))
    GlobalHydra.instance().clear()
    VersionBase.set_instance(copy.copy(version))
    try:
        yield
    finally:
        GlobalHydra.set_instance(theirs)
        VersionBase.set_instance(version)
        JobRuntime.instance().set("name", job_name)


def _interpolated(given: dict[str, Any]) -> dict[str, Any]:
    """Fill in `${…}` in folders and W&B's names, and `${now:…}` anywhere."""
    texts = {key: value for key, value in given.items() if isinstance(value, str)}
    asked = [k for k, v in texts.items() if ("${" if k in _FOLDERS + WANDB_KEYS else "${now:") in v]
    if not asked:
        return given
    known = OmegaConf.create({"hydra": {"job": {"name": "dpjax"}}})
    for key, text in texts.items():
        OmegaConf.update(known, key, text if key in asked else text.replace("${", r"\${"))
    return given | {key: str(OmegaConf.select(known, key)) for key in asked}


def _with_one_folder(given: dict[str, Any]) -> dict[str, Any]:
    """Return the settings with Hydra's names for the sweep's folder turned into `out`."""
    named = {key: given.pop(key) for key in _FOLDERS if key in given}
    if len(set(named.values())) > 1:
        raise InputError(f"{' and '.join(named)} each name the sweep's folder; give one of them")
    return given | {"out": next(iter(named.values()))} if named else given


def _tracking(key: str, given: dict[str, Any], usual: Any) -> Any:
    """Take one of W&B's settings out of `given`, or else from its variable or the config."""
    name = f"wandb.{key}" if f"wandb.{key}" in given else f"WANDB_{key.upper()}"
    value = given.pop(name, None) or os.environ.get(name) or usual
    if key == "mode" and (value := _OLD_MODES.get(value, value)) not in _WANDB_MODES:
        raise unknown(name, value, _WANDB_MODES)
    return None if value == "null" else value


def _flat(params: object, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield a nested mapping's values as text, under dotted keys."""
    if not isinstance(params, dict):
        raise InputError(f"{_PARAMS[:-1]} must be a mapping, as in {_PARAMS}N=10,20")
    for key, value in params.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}".lstrip("+"), "null" if value is None else str(value)


def _check_sweeper(engine: Engine) -> None:
    """Refuse a sweeper other than ours, and each of its settings that dpjax would not obey."""
    extra = {k: v for k, v in engine.sweeper.items() if k not in ("params", "_target_")}
    if engine.search:
        sampler = engine.search["sampler"]
        extra = {k: v for k, v in extra.items() if k not in _SEARCH_KEYS}
        if isinstance(sampler, dict):
            extra |= {f"sampler.{k}": v for k, v in sampler.items() if k not in ("name", "seed")}
    elif not (target := engine.sweeper.get("_target_", "")).endswith(".BasicSweeper"):
        raise InputError(f"hydra/sweeper must be basic or optuna, got {target}")
    for key, value in extra.items():
        if value is not None and (key, value) != ("n_jobs", 1):
            raise InputError(f"hydra.sweeper.{key} would have no effect in dpjax; leave it out")


def _check_overrides(engine: Engine, overrides: Sequence[str]) -> None:
    """Refuse each of Hydra's other settings that dpjax would not obey."""
    if engine.kind not in ("basic", "joblib", "local", "slurm"):
        raise InputError(f"hydra/launcher must be joblib's or submitit's, got {engine.kind}")
    if engine.tasks and engine.in_process:
        raise InputError(f"{_TASKS} needs a launcher, such as hydra/launcher=joblib")
    for key, _, text in (word.lstrip("+").partition("=") for word in overrides):
        if engine.in_process and key.startswith((*_LAUNCHERS_OWN, "hydra.launcher")):
            raise InputError(f"{key} needs a launcher, such as hydra/launcher=joblib")
        obeyed = key.startswith(_OBEYED + _LAUNCHERS_OWN) and key not in _TRUE_ANYWAY
        if not obeyed and text.lower() not in _TRUE_ANYWAY.get(key, ()):
            raise InputError(f"{key}={text} would have no effect in dpjax; leave it out")


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "\\'") + "'"
