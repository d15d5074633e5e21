"""The text of `dpjax list`."""

import inspect
import textwrap
from collections.abc import Callable
from pathlib import Path

import yaml

from dpjax.io.code import function_named
from dpjax.sweep.experiment import experiment_files


def describe(name: str | None, config_dir: Path | None) -> str:
    """Describe all experiments, or one's keys and methods, or the options of `module:attr`."""
    if name is not None:
        return _method(name, function_named(name)) if ":" in name else _experiment(name, config_dir)
    files = experiment_files(config_dir)
    width = max(map(len, files))
    return "\n".join(f"{name:{width}}  {_description(path)}" for name, path in files.items())


def _description(path: Path) -> str:
    try:
        content = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError:
        return "(not valid YAML)"
    return str(content.get("description", "")) if isinstance(content, dict) else ""


def _experiment(name: str, config_dir: Path | None) -> str:
    from dpjax import settings  # Hydra and JAX are slow to import
    from dpjax.sweep.grid import config_keys, read_request

    request = read_request({"experiment": name}, config_dir)
    experiment = request.experiment
    values = {key: [value] for key, value in settings.defaults(experiment.config).items()}
    values |= request.grid
    rows = [("trials", "int", str(request.trials))]
    for key, (kind, _) in config_keys(experiment).items():
        shown = ["(derived)" if v is None else str(v) for v in values.get(key, ["(required)"])]
        alone = ",".join(map(str, request.vary.get(key, [])))
        rows.append(
            (key, kind.__name__.lower(), ",".join(shown) + (alone and f"; alone over {alone}"))
        )
    width = max(len(key) for key, _, _ in rows)
    lines = [f"{name}: {request.spec.description}"]
    lines += [f"  {key:{width}}  {kind:5}  {shown}" for key, kind, shown in rows]
    if experiment.family:
        problem = f"{experiment.family.problem.__module__}.{experiment.family.problem.__name__}"
        lines += ["", f"{experiment.method_key}= takes module:attr, a function of a {problem}, or:"]
        lines += [_method(*each) for each in experiment.family.methods.items()]
    return "\n".join(lines)


def _method(name: str, method: Callable[..., object]) -> str:
    from dpjax.privacy.family import ANY_OTHER, REQUIRED, options_of

    method = inspect.unwrap(method)
    about = (inspect.getdoc(getattr(method, "func", method)) or "").partition("\n")[0]
    lines = [f"{name}: {about}" if about else name]
    for option, (_, default, meaning) in options_of(method).items():
        usual = "" if default is None or default is REQUIRED else f"={default}"
        text = f"options.{'NAME' if option == ANY_OTHER else option}{usual}  {meaning}"
        lines.append(textwrap.fill(text, 100, initial_indent="    ", subsequent_indent=" " * 8))
    return "\n".join(lines)
