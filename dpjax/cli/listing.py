"""What there is to run: the text of `dpjax list`, and the words for tab completion."""

import argparse
import contextlib
import inspect
import textwrap
from collections.abc import Callable
from pathlib import Path

import yaml

from dpjax.cli.flags import SWEEPS
from dpjax.errors import InputError
from dpjax.io.code import function_named, looking_in
from dpjax.limits import check_yaml
from dpjax.sweep.experiment import CONF, experiment_files

_OTHERS, _YOURS = "Beyond the papers", "Your own"


def describe(name: str | None, config_dir: Path | None) -> str:
    """Describe all experiments, or one's keys and methods, or the options of `module:attr`."""
    if name is not None:
        return _method(name, function_named(name)) if ":" in name else _experiment(name, config_dir)
    files = experiment_files(config_dir)
    papers = yaml.safe_load((CONF / "papers.yaml").read_bytes())
    titles = {family: paper["title"] for family, paper in papers.items()} | {"audit": "The auditor"}
    groups: dict[str, list[str]] = {title: [] for title in [*titles.values(), _OTHERS, _YOURS]}
    width = max(map(len, files))
    for name, path in files.items():
        title = titles.get(name.partition("_")[0], _OTHERS) if path.is_relative_to(CONF) else _YOURS
        groups[title].append(f"  {name:{width}}  {_description(path)}")
    return "\n\n".join("\n".join([title, *lines]) for title, lines in groups.items() if lines)


def _description(path: Path) -> str:
    """Return the description in an experiment's YAML file."""
    try:
        check_yaml(str(path), path.read_bytes())
        content = yaml.safe_load(path.read_bytes())
    except (yaml.YAMLError, InputError):
        return "(not valid YAML)"
    return str(content.get("description", "")) if isinstance(content, dict) else ""


def _experiment(name: str, config_dir: Path | None) -> str:
    """Describe an experiment's keys, with their types and values, and its methods."""
    from dpjax import settings  # Hydra and JAX are slow to import
    from dpjax.sweep.grid import config_keys, read_request

    request = read_request({"experiment": name}, config_dir)
    experiment = request.experiment
    values = {key: [value] for key, value in settings.defaults(experiment.config).items()}
    values |= request.grid
    rows = [("trials", "int", str(request.trials))]
    for key, (kind, _) in config_keys(experiment).items():
        shown = ["(derived)" if v is None else str(v) for v in values.get(key, ["(required)"])]
        text = ",".join(shown)
        if key in request.vary:
            text += f"; alone over {','.join(map(str, request.vary[key]))}"
        rows.append((key, kind.__name__.lower(), text))
    width = max(len(key) for key, _, _ in rows)
    lines = [f"{name}: {request.spec.description}"]
    lines += [f"  {key:{width}}  {kind:5}  {shown}" for key, kind, shown in rows]
    if experiment.family:
        problem = f"{experiment.family.problem.__module__}.{experiment.family.problem.__name__}"
        lines += ["", f"{experiment.method_key}= takes module:attr, a function of a {problem}, or:"]
        lines += [_method(*each) for each in experiment.family.methods.items()]
    return "\n".join(lines)


def _method(name: str, method: Callable[..., object]) -> str:
    """Describe a method and its options."""
    from dpjax.privacy.family import ANY_OTHER, REQUIRED, options_of

    method = inspect.unwrap(method)
    about = (inspect.getdoc(getattr(method, "func", method)) or "").partition("\n")[0]
    lines = [f"{name}: {about}" if about else name]
    for option, (_, default, meaning) in options_of(method).items():
        usual = "" if default is None or default is REQUIRED else f"={default}"
        text = f"options.{'NAME' if option == ANY_OTHER else option}{usual}  {meaning}"
        lines.append(textwrap.fill(text, 100, initial_indent="    ", subsequent_indent=" " * 8))
    return "\n".join(lines)


def complete(prefix: str, parsed_args: argparse.Namespace, **_: object) -> list[str]:
    """Return the names, keys or settings that could finish the word `prefix`, for argcomplete."""
    config_dir = parsed_args.config_dir
    if parsed_args.command == "list":
        return list(experiment_files(config_dir))
    if parsed_args.command not in SWEEPS:
        return []  # the shell then offers its files
    given = dict(word.partition("=")[::2] for word in parsed_args.settings or [])
    values = {
        "experiment": list(experiment_files(config_dir)),
        "trials": [],
        "out": [],
        "quick": ["true", "false"],
        "wandb.mode": ["offline", "online", "disabled"],
        "hydra/launcher": ["joblib", *(path.stem for path in CONF.glob("hydra/launcher/*.yaml"))],
        "hydra/sweeper": ["basic", "optuna"],
    }
    key, equals, text = prefix.partition("=")
    if "experiment" in given and key not in values:
        with contextlib.suppress(InputError), looking_in(config_dir):  # the name may be misspelt
            values |= _choices(given["experiment"], config_dir)
    if not equals:
        return [f"{name}=" for name in values if name not in given]
    listed = text[: text.rfind(",") + 1]
    return [f"{key}={listed}{value}" for value in values.get(key, [])]


def _choices(name: str, config_dir: Path | None) -> dict[str, list[str]]:
    """Return an experiment's keys, each with its values if those can be listed."""
    from dpjax.sweep.grid import config_keys, read_request  # Hydra and JAX are slow to import

    experiment = read_request({"experiment": name}, config_dir).experiment
    kinds = config_keys(experiment).items()
    keys = {key: ["true", "false"] if kind is bool else [] for key, (kind, _) in kinds}
    if family := experiment.family:
        keys |= {f"options.{option}": [] for option in family.options}
        keys[experiment.method_key] = list(family.methods)
    return keys
