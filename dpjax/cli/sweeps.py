"""`dpjax run`, `tune`, `solve` and `compare`. A sweep's exit status is 1 if a point failed."""

import argparse
import contextlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from dpjax import settings
from dpjax.errors import InputError
from dpjax.io.atomic import check_writable
from dpjax.overrides import parse_values
from dpjax.sweep import devices, hosts
from dpjax.sweep.grid import Request, config_keys, read_request
from dpjax.sweep.running import (
    Outcome,
    check,
    check_agreement,
    list_failures,
    print_plan,
    publish,
    run_sweep,
)
from dpjax.sweep.storage import Store
from dpjax.sweep.style import Style


def main(args: argparse.Namespace, words: Sequence[str], command: str) -> int:
    """Run, tune or solve, or only print the settings, and return the exit status."""
    if args.resolve and not args.cfg:
        raise InputError("--resolve goes with --cfg")
    devices.configure()
    if args.cfg:
        print(_as_yaml(read_request(words, args.config_dir), args.cfg), end="")
        return 0
    return {"run": run, "tune": tune, "solve": solve}[args.command](args, words, command)


def run(args: argparse.Namespace, words: Sequence[str], command: str) -> int:
    """Run or resume a sweep, on one host or several."""
    named = (args.coordinator, args.hosts, args.host)
    is_spread = args.distributed or named != (None, None, None)
    launchers = {word.partition("hydra/launcher=")[2] for word in words} - {"", "basic"}
    if is_spread and launchers:  # before the hosts wait for each other
        raise InputError("several hosts and a launcher are two ways to spread a sweep; choose one")
    with contextlib.ExitStack() as stack:
        if is_spread and not args.dry_run:
            stack.enter_context(hosts.joined(*named, detect=args.distributed))
        request = hosts.on_each(lambda: read_request(words, args.config_dir))
        if request.engine.search:
            if is_spread or args.dry_run:
                raise InputError("hydra/sweeper=optuna has no dry run, and runs from one host")
            return _tune(request, command)
        checked = hosts.on_each(lambda: check(request))
        if args.dry_run:
            return print_plan(checked)
        check_agreement(checked)
        outcome = run_sweep(checked, command)
        if hosts.cluster.number:
            return list_failures(outcome.failures)
    return finish(outcome)


def tune(args: argparse.Namespace, words: Sequence[str], command: str) -> int:
    """Search each method's options."""
    request = read_request(words, args.config_dir)
    return _tune(request, command, args.metric, args.maximize, args.candidates, args.search_trials)


def solve(args: argparse.Namespace, words: Sequence[str], command: str) -> int:
    """Find the least value of a key that meets a target."""
    from dpjax.sweep import solving

    question = solving.Question(args.key, args.metric, args.at_most, args.at_least, args.resolution)
    return finish(solving.solve(read_request(words, args.config_dir), question, command))


def finish(outcome: Outcome) -> int:
    """Write and print the report, and return the exit status."""
    status = publish(outcome, is_command=True)
    return list_failures(outcome.failures, outcome.request.out) or status


def _tune(request: Request, command: str, *plan: Any) -> int:
    from dpjax.sweep import tuning  # Optuna is slow to import

    named = (request.engine.search or {}).get("params", ())
    return finish(tuning.tune(request, tuning.Plan(*plan), command, named))


def _as_yaml(request: Request, part: str) -> str:
    """Return the settings as they would run, in YAML. A list is swept, and null is derived."""
    kinds, usual = config_keys(request.experiment), settings.defaults(request.experiment.config)

    def typed(key: str, values: list[object]) -> object:
        plain = []
        for value in values:
            if key in kinds and not isinstance(value, settings.Interval):
                value = settings.coerce(key, value, *kinds[key])
            plain.append(str(value) if isinstance(value, (Path, settings.Interval)) else value)
        return plain if len(plain) > 1 else plain[0]

    job = {"experiment": request.name, "trials": request.trials, "out": str(request.out)}
    job |= {key: typed(key, [usual[key]]) if key in usual else "???" for key in kinds}
    job |= {key: typed(key, values) for key, values in request.grid.items()}
    job |= {"vary": {k: typed(k, v) for k, v in request.vary.items()}} if request.vary else {}
    job |= {"wandb": request.engine.wandb, "launch": {"tasks": request.engine.tasks}}
    own = {"launcher": request.engine.launcher, "sweeper": request.engine.sweeper}
    hydra = {"hydra": {"run": {"dir": str(request.out)}, "sweep": {"dir": str(request.out)}} | own}
    shown = {"job": job, "hydra": hydra, "all": hydra | job}[part]
    return str(yaml.safe_dump(shown, sort_keys=False, allow_unicode=True))


def compare(args: argparse.Namespace, words: Sequence[str]) -> None:
    """Compare two folders, or two methods in one, and write the page."""
    from dpjax.sweep import api  # pandas and matplotlib are slow to import
    from dpjax.sweep.comparison import write_comparison

    style, others = Style.from_flags(args.style, args.width, args.name), list(words)
    if len(words) == 1 and words[0].startswith("method="):
        others = parse_values("method", words[0].removeprefix("method="), str)
        if len(others) != 2:
            raise InputError(f"{words[0]} must name two methods, as in method=mine:fit,noisyhead")
    names = [Path(each).absolute().name for each in (args.folder, *others)]
    out = args.out or Path("runs/compare", re.sub(r"[^\w.-]+", "_", "-".join(names))[:120])
    check_writable(out / "compare.html")
    if (out / "figures").exists() and not (out / "compare.csv").exists():
        raise InputError(f"{out} has figures that are not a comparison's; choose another --out")
    Store(out).check_links(["figures"])
    comparison = api.compare(args.folder, *others, metric=args.metric)
    write_comparison(comparison, out, style)
    print(f"{comparison!r}\nReport: {out / 'compare.html'}")
