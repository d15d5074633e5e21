"""`dpjax run`, `tune` and `solve`. Each returns its exit status: 1 if a point failed."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from dpjax import settings
from dpjax.errors import InputError
from dpjax.sweep import devices, hosts
from dpjax.sweep.engine import composed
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


def main(args: argparse.Namespace, words: Sequence[str], command: str) -> int:
    if args.resolve and not args.cfg:
        raise InputError("--resolve goes with --cfg")
    devices.configure()
    if args.cfg:
        print(_as_yaml(read_request(words, args.config_dir), args.cfg), end="")
        return 0
    return {"run": run, "tune": tune, "solve": solve}[args.command](args, words, command)


def run(args: argparse.Namespace, words: Sequence[str], command: str) -> int:
    cluster: hosts.Cluster | None = hosts.Cluster(
        args.coordinator, args.hosts, args.host, args.distributed
    )
    cluster = None if cluster == hosts.Cluster() else cluster
    launchers = {word.partition("hydra/launcher=")[2] for word in words} - {"", "basic"}
    if cluster and launchers:  # before the hosts wait for each other
        raise InputError("several hosts and a launcher are two ways to spread a sweep; choose one")
    with hosts.joined(None if args.dry_run else cluster):
        request = hosts.on_each(lambda: read_request(words, args.config_dir))
        if request.engine.search:
            if cluster or args.dry_run:
                raise InputError("hydra/sweeper=optuna has no dry run, and runs from one host")
            return _tune(request, command)
        checked = hosts.on_each(lambda: check(request))
        if args.dry_run:
            return print_plan(checked)
        check_agreement(checked)
        outcome = run_sweep(checked, command)
        if hosts.number():
            return list_failures(outcome.failures)
    return finish(outcome)


def tune(args: argparse.Namespace, words: Sequence[str], command: str) -> int:
    request = read_request(words, args.config_dir)
    return _tune(request, command, args.metric, args.maximize, args.candidates, args.search_trials)


def solve(args: argparse.Namespace, words: Sequence[str], command: str) -> int:
    from dpjax.sweep import solving

    question = solving.Question(args.key, args.metric, args.at_most, args.at_least, args.resolution)
    return finish(solving.solve(read_request(words, args.config_dir), question, command))


def finish(outcome: Outcome) -> int:
    status = publish(outcome, is_command=True)
    return list_failures(outcome.failures, outcome.request.out) or status


def _tune(request: Request, command: str, *plan: Any) -> int:
    from dpjax.sweep import tuning  # Optuna is slow to import

    named = (request.engine.search or {}).get("params", ())
    return finish(tuning.tune(request, tuning.Plan(*plan), command, named))


def _as_yaml(request: Request, part: str) -> str:
    """Return the settings as they would run, in YAML. A list is swept, and null is derived."""
    kinds, usual = config_keys(request.experiment), settings.defaults(request.experiment.config)

    def typed(key: str, values: list[Any]) -> Any:
        plain = [
            str(v)
            if isinstance(v, settings.Interval)
            else settings.coerce(key, v, *kinds[key])
            if key in kinds
            else v
            for v in values
        ]
        plain = [str(value) if isinstance(value, Path) else value for value in plain]
        return plain if len(plain) > 1 else plain[0]

    job = {"experiment": request.name, "trials": request.trials, "out": str(request.out)}
    job |= {key: typed(key, [usual[key]]) if key in usual else "???" for key in kinds}
    job |= {key: typed(key, values) for key, values in request.grid.items()}
    job |= {"vary": {k: typed(k, v) for k, v in request.vary.items()}} if request.vary else {}
    job |= {"wandb": request.engine.wandb, "launch": {"tasks": request.engine.tasks}}
    with composed(request.engine.overrides) as config:
        own = {key: OmegaConf.to_container(config.hydra[key]) for key in ("launcher", "sweeper")}
    hydra = {"hydra": {"run": {"dir": str(request.out)}, "sweep": {"dir": str(request.out)}} | own}
    shown = {"job": job, "hydra": hydra, "all": hydra | job}[part]
    return str(yaml.safe_dump(shown, sort_keys=False, allow_unicode=True))
