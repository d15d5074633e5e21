"""Tab completion, under Hydra's flag: `-sc install=SHELL`, `uninstall=SHELL` and `query=SHELL`."""

import argparse
import itertools
import os
from pathlib import Path

from dpjax.cli.sweep_flags import commands_in, flags_of
from dpjax.errors import InputError
from dpjax.io.code import looking_in
from dpjax.sweep.experiment import CONF, experiment_files

_BASH = """\
_dpjax_complete() {
  local IFS=$'\\n'
  COMPREPLY=($(COMP_LINE="${COMP_LINE:0:COMP_POINT}" dpjax -sc query=bash 2>/dev/null))
  if [[ ${#COMPREPLY[@]} == 1 && $COMPREPLY != *[=.] ]]; then COMPREPLY=("$COMPREPLY "); fi
}
complete -o nospace -o default -F _dpjax_complete dpjax"""
_SCRIPTS = {
    "install=bash": _BASH,
    "install=zsh": "autoload -U +X bashcompinit && bashcompinit\n" + _BASH.replace("=bash", "=zsh"),
    "install=fish": "complete -c dpjax -a '(COMP_LINE=(commandline -cp) dpjax -sc query=fish)'",
    "uninstall=bash": "complete -r dpjax",
    "uninstall=zsh": "compdef -d dpjax",
    "uninstall=fish": "complete -e -c dpjax",
}
_SWEEPS = ("run", "tune", "solve")


def completion(order: str, parser: argparse.ArgumentParser) -> str:
    if order in _SCRIPTS:
        return _SCRIPTS[order]
    if order not in ("query=bash", "query=zsh", "query=fish"):
        raise InputError(
            f"-sc takes install=SHELL or uninstall=SHELL, for bash, zsh or fish; got {order}"
        )
    line = os.environ.get("COMP_LINE", "")
    words = line.split()
    last = words.pop() if line and not line[-1].isspace() else ""
    try:
        found = [word for word in _candidates(words[1:], last, parser) if word.startswith(last)]
    except InputError:  # the line is not finished
        return ""
    # Bash replaces only what follows the last = or colon.
    done = max(last.rfind("="), last.rfind(":")) + 1 if order == "query=bash" else 0
    return "\n".join(word[done:] for word in dict.fromkeys(found))


def _candidates(words: list[str], last: str, parser: argparse.ArgumentParser) -> list[str]:
    commands = commands_in(parser)
    if not words or words[0] not in commands:
        return list(commands)
    flags = flags_of(parser, words[0])
    if last.startswith("-"):
        return list(flags)
    if (choices := flags.get(words[-1])) is not None:
        return choices
    after = dict(itertools.pairwise(words))
    folder = after.get("--config-dir") or after.get("-cd")
    config_dir = Path(folder).expanduser() if folder else None
    if words[0] not in _SWEEPS:
        return list(experiment_files(config_dir)) if words == ["list"] else []
    given = dict(word.partition("=")[::2] for word in words)
    values = {
        "experiment": list(experiment_files(config_dir)),
        "trials": [],
        "out": [],
        "quick": ["true", "false"],
        "wandb.mode": ["offline", "online", "disabled"],
        "hydra/launcher": ["joblib", *(path.stem for path in CONF.glob("hydra/launcher/*.yaml"))],
        "hydra/sweeper": ["basic", "optuna"],
    }
    if "experiment" in given and last.partition("=")[0] not in values:
        with looking_in(config_dir):
            values |= _keys_of(given["experiment"], config_dir)
    key, equals, text = last.partition("=")
    if not equals:
        return [f"{name}=" for name in values if name not in given]
    return [f"{key}={text[: text.rfind(',') + 1]}{value}" for value in values.get(key, [])]


def _keys_of(name: str, config_dir: Path | None) -> dict[str, list[str]]:
    from dpjax.sweep.grid import config_keys, read_request  # JAX is slow to import

    experiment = read_request({"experiment": name}, config_dir).experiment
    kinds = config_keys(experiment).items()
    keys = {key: ["true", "false"] if kind is bool else [] for key, (kind, _) in kinds}
    if family := experiment.family:
        keys |= {f"options.{option}": [] for option in family.options}
        keys[experiment.method_key] = list(family.methods)
    return keys
