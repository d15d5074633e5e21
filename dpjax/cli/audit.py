"""`dpjax audit`: one of our mechanisms or a user's function, with its trade-off curve."""

import argparse
import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dpjax import settings
from dpjax.audit import audit, search
from dpjax.audit.methods import SEARCHED, audit_pairs, hardest
from dpjax.audit.searching.api import folder_name
from dpjax.cli.audit_report import save
from dpjax.cli.point import read_point
from dpjax.errors import InputError, count, positive, unknown
from dpjax.experiments import audits
from dpjax.io.arrays import read_any
from dpjax.io.atomic import check_writable
from dpjax.io.code import function_named, object_named
from dpjax.io.progress import progress_bar
from dpjax.privacy import Family
from dpjax.sweep import devices
from dpjax.sweep.experiment import own_options

_SECONDS = 60
_OF_A_SEARCH = ("bounds", "inside", "keep_going", "workers")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Choice:
    method: str
    options: str | None = None


def audit_command(args: argparse.Namespace, words: list[str]) -> int:
    """Returns the exit status: 1 on a violation."""
    if args.name is None:
        print("\n".join(audits.NAMES))
        return 0
    devices.configure(cpu_devices=1)
    options = {name: getattr(args, name) for name in ("seed", "confidence", "gaussian", "host")}
    options |= {
        "runs": count("runs", args.runs),
        "last_bits": not args.no_last_bits,
        "score": args.score and function_named(args.score),
    }
    given = settings.split_arguments(words)
    of_family = bool(given) or ":" not in args.name
    runs, yours = options["runs"], _search if args.like else _function
    name, pairs, work = _method(args, given, options) if of_family else yours(args, options)
    out = _folder(args, name)
    check_writable(out / "audit.json")
    with _progress(name, pairs * runs, None if of_family else args.seconds) as advance:
        try:
            found = work(progress=advance)
        except InputError:
            raise
        except Exception as error:  # status 1 must mean a violation, and nothing else
            raise InputError(f"the audit failed: {type(error).__name__}: {error}") from error

    (pair, worst), *others = found.items()
    print(worst)
    if of_family:
        bounds = "".join(f"; {name}, {other.lower_bound:.3g}" for name, other in others)
        print(f"Neighbours: {pair}{bounds}.")
    save(out, name, found)
    if worst.counted:
        print(f"Curve: {out / 'trade_off.png'}")
    return int(worst.violated)


def _family(name: str, has_method: bool) -> tuple[Family, str]:
    """And the method that the name stands for: FAMILY, FAMILY.METHOD, METHOD or module:FAMILY."""
    if ":" in name:
        if not isinstance(family := object_named(name), Family):
            raise InputError(f"method= and options. are for a family, and {name} is not one")
    elif not (family := audits.FAMILIES.get(name)):
        if has_method:
            raise unknown("family", name, audits.FAMILIES)
        name, _, method = audits.full_name(name).partition(".")
        return audits.FAMILIES[name], method
    return family, next(iter(family.methods))


def _method(
    args: argparse.Namespace, given: dict[str, str], options: dict[str, Any]
) -> tuple[str, int, Any]:
    family, method = _family(args.name, "method" in given)
    choice = read_point(family, _Choice, {"method": method} | given, "an audit is of one method")
    name = f"{family.name}.{choice.method}"
    if args.neighbours or args.distance:
        raise InputError(f"{name} has its own neighbours; --neighbours is for module:function")
    _refuse(args, ("like", "adjacency", *_OF_A_SEARCH), f"is for module:function, and not {name}")
    epsilon = 1.0 if args.epsilon is None else args.epsilon
    budget: dict[str, Any] = {
        "epsilon": epsilon,
        "delta": 1e-5 if args.delta is None else args.delta,
    }
    pairs = hardest(family, choice.method, *budget.values(), **own_options(choice))
    return (
        name,
        len(pairs),
        functools.partial(audit_pairs, pairs, seconds=args.seconds, **budget, **options),
    )


def _function(args: argparse.Namespace, options: dict[str, Any]) -> tuple[str, int, Any]:
    if args.neighbours is None:
        raise InputError(
            "give an input to search from, --like DATA.npy, or two that differ in one record, "
            f"--neighbours A.npy B.npy; for a family's method, write dpjax audit FAMILY "
            f"method={args.name}"
        )
    _refuse(args, _OF_A_SEARCH, "is for a search, with --like in place of --neighbours")
    function, (a, b) = function_named(args.name), map(read_any, args.neighbours)
    if args.neighbours[0].read_bytes() == args.neighbours[1].read_bytes():
        raise InputError("the two neighbours are the same, so no audit could tell them apart")
    names = ("epsilon", "delta", "distance", "adjacency", "seconds")
    options |= {name: getattr(args, name) for name in names}
    if args.seconds is not None and not _has_runs(args):
        options["runs"] = 2**31 - 1
    return (
        args.name,
        1,
        lambda progress: {"yours": audit(function, a, b, progress=progress, **options)},
    )


def _search(args: argparse.Namespace, options: dict[str, Any]) -> tuple[str, int, Any]:
    _refuse(args, ("neighbours", "distance", "gaussian"), "does not go with --like")
    function, example = function_named(args.name), read_any(args.like)
    args.seconds = _SECONDS if args.seconds is None else args.seconds
    del options["gaussian"]
    options |= {
        name: getattr(args, name)
        for name in ("epsilon", "delta", "adjacency", "seconds", "workers")
    }
    options |= {"bounds": _bounds(args.bounds, example), "out": _folder(args, args.name)}
    options |= {"outside": not args.inside, "stop_early": not args.keep_going}
    options["runs"] = options["runs"] if _has_runs(args) else None
    work = functools.partial(search, function, example, **options)
    return args.name, 1, lambda progress: {SEARCHED: work(progress=progress)}


def _bounds(given: list[list[float]] | None, example: Any) -> Any:
    """One pair serves all. Several are for a file's arrays in turn, or for an array's columns."""
    if not given or len(given) == 1:
        return given and tuple(given[0])
    parts = len(example) if isinstance(example, dict) else example.shape[-1:] and example.shape[-1]
    if len(given) != parts:
        kind = "arrays" if isinstance(example, dict) else "columns"
        raise InputError(f"give --bounds once, or once for each of the {parts or 1} {kind}")
    return (
        dict(zip(example, given, strict=True))
        if isinstance(example, dict)
        else tuple(zip(*given, strict=True))
    )


def _has_runs(args: argparse.Namespace) -> bool:
    return isinstance(args.runs, float)  # the flag's default is an int


def _refuse(args: argparse.Namespace, names: tuple[str, ...], why: str) -> None:
    for name in names:
        if (value := getattr(args, name)) is not None and value is not False:
            raise InputError(f"--{name.replace('_', '-')} {why}")


def _folder(args: argparse.Namespace, name: str) -> Path:
    return args.out or Path("runs", "audit", folder_name(name))


@contextlib.contextmanager
def _progress(name: str, runs: int, seconds: float | None) -> Iterator[Callable[[int], None]]:
    """In runs, or in seconds where those are the limit."""
    if seconds is None:
        with progress_bar(name, runs, "runs", lazy=True) as advance:
            yield advance
        return
    start, shown, total = time.monotonic(), 0, math.ceil(positive("seconds", seconds))

    def tick(_: int) -> None:
        nonlocal shown
        before, shown = shown, min(int(time.monotonic() - start), total)
        advance(shown - before)

    with progress_bar(name, total, "seconds", lazy=True) as advance:
        yield tick
