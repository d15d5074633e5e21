"""Finding experiments: ours, and those in a user's folder."""

import importlib
from pathlib import Path
from types import ModuleType

from dpjax.errors import InputError, unknown
from dpjax.files.code import PACKAGE, import_file, provided
from dpjax.sweep.define.experiment import Experiment

CONF = PACKAGE / "conf"


def experiment_files(config_dir: Path | None) -> dict[str, Path]:
    """Return each experiment's YAML file, by name."""
    found = {path.stem: path for path in sorted(CONF.glob("experiment/*.yaml"))}
    if config_dir is not None:
        for path in sorted(config_dir.glob("experiment/*.yaml")):
            if found.setdefault(path.stem, path) != path:
                raise InputError(f"{path} has the name of a built-in experiment; rename it")
    return found


def find(name: str, config_dir: Path | None) -> Path:
    files = experiment_files(config_dir)
    if name not in files:
        error = unknown("experiment", name, files)
        raise InputError(f"{error} (your own is experiment/NAME.yaml, under --config-dir)")
    return files[name]


def load(module: str, config_dir: Path | None) -> tuple[Experiment, Path | str]:
    """Return the experiment in `module`.py and that file, or a passed one and its name."""
    if passed := provided(module):
        return passed.value, module
    code, path = load_module(module, config_dir)
    if not isinstance(experiment := getattr(code, "experiment", None), Experiment):
        raise InputError(f"{path} must define experiment = dpjax.sweep.Experiment(...)")
    return experiment, path


def load_module(module: str, config_dir: Path | None) -> tuple[ModuleType, Path]:
    folders = [config_dir / sub for sub in ("", "experiment", "experiments")] if config_dir else []
    for path in (folder.absolute() / f"{module}.py" for folder in folders):
        if path.is_file():
            return import_file(path), path
    ours = module if "/" in module else module.replace("_", "/", 1)  # FAMILY_NAME, or claims/NAME
    path = PACKAGE / "experiments" / f"{ours}.py"
    if not path.is_file():
        raise InputError(f"cannot find the experiment's code, {module}.py; give its --config-dir")
    return importlib.import_module(f"dpjax.experiments.{ours.replace('/', '.')}"), path
