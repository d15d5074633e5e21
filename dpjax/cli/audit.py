"""`dpjax audit`: one of our mechanisms or a user's function, with its trade-off curve."""

import argparse
import contextlib
import dataclasses
import functools
import json
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dpjax import settings
from dpjax.audit import Audit, audit, search
from dpjax.audit.methods import SEARCHED, audit_pairs, hardest, sizes_of
from dpjax.audit.searching import folder_name
from dpjax.cli.point import read_point
from dpjax.errors import InputError, count, positive, unknown
from dpjax.experiments import audits
from dpjax.io.arrays import read_any
from dpjax.io.atomic import check_writable, write_atomic
from dpjax.io.code import function_named, object_named
from dpjax.io.progress import progress_bar
from dpjax.overrides import parse_values
from dpjax.privacy import Family
from dpjax.sweep import devices
from dpjax.sweep.experiment import own_options

FORMAT = 1  # of audit.json

_RUNS, _SECONDS = 10**6, 60
_OF_A_SEARCH = ("bounds", "inside", "keep_going", "workers")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Choice:
    method: str
    options: str | None = None


class _Job(NamedTuple):
    """An audit that is ready to run."""

    name: str
    run: Callable[..., dict[str, Audit]]  # takes `progress`, and returns each pair's audit
    runs: int = 0  # of all the pairs, unless time is the limit
    seconds: float | None = None
    sizes: list[str] | None = None  # that can be set, for a family's method


def audit_command(args: argparse.Namespace, words: list[str]) -> int:
    """Run the audit and print it. Return the exit status, which is 1 on a violation."""
    if args.name is None:
        print("\n".join(audits.NAMES))
        return 0
    devices.configure(cpu_devices=1)
    options = {name: getattr(args, name) for name in ("seed", "confidence", "host")}
    options |= {
        "runs": None if args.runs is None else count("runs", args.runs, least=0),
        "last_bits": not args.no_last_bits,
        "from_inside": not args.black_box,
        "score": args.score and function_named(args.score),
    }
    if options["runs"] == 0:
        _refuse(args, ("score", "gaussian", "host", "keep_going"), "does not go with --runs 0")
    if (given := settings.split_arguments(words)) or ":" not in args.name:
        job = _method_job(args, given, options)
    else:
        job = _search_job(args, options) if args.like else _pair_job(args, options)
    out = _folder(args, job.name)
    check_writable(out / "audit.json")
    with _progress(job) as advance:
        try:
            found = job.run(progress=advance)
        except InputError:
            raise
        except Exception as error:  # status 1 must mean a violation, and nothing else
            raise InputError(f"the audit failed: {type(error).__name__}: {error}") from error

    (pair, worst), *others = found.items()
    print(worst)
    if job.sizes is not None:
        print(f"Neighbours: {pair}.")
        for name, other in others:
            print(f"  {name}: {_summary(other)}")
    if job.sizes:
        print(f"To audit at your own sizes, set {', '.join(f'{x}=' for x in job.sizes)}.")
    _save(out, job.name, found)
    if len(worst.misses):
        print(f"Curve: {out / 'trade_off.png'}")
    return int(worst.violated)


def _summary(found: Audit) -> str:
    """Return one of a method's other audits on one line."""
    parts = [found.verdict]
    if found.runs:
        parts.append(f"epsilon is at least {found.lower_bound:.3g}")
    if found.inside and found.inside.share:
        parts.append(f"from inside it spends {found.inside.share:.2%}")
    sizes = [note for note in found.notes if note.startswith("It was audited at")]
    return " ".join([f"{', '.join(parts)}.", *sizes])


def _resolve_method(name: str, has_method: bool) -> tuple[Family, str]:
    """Return the family and the method of FAMILY, FAMILY.METHOD, METHOD or module:FAMILY."""
    if ":" in name:
        if not isinstance(family := object_named(name), Family):
            raise InputError(f"method= and options. are for a family, and {name} is not one")
    elif not (family := audits.FAMILIES.get(name)):
        if has_method:
            raise unknown("family", name, audits.FAMILIES)
        name, _, method = audits.full_name(name).partition(".")
        return audits.FAMILIES[name], method
    return family, next(iter(family.methods))


def _method_job(args: argparse.Namespace, given: dict[str, str], options: dict[str, Any]) -> _Job:
    """Return the audit of a family's method, on its hardest neighbours."""
    family, method = _resolve_method(args.name, "method" in given)
    names, sizes = sizes_of(family, given.get("method", method).split(",")[0]), {}
    for size in given.keys() & names:
        sizes[size], *more = parse_values(size, given.pop(size), int)
        if more:
            raise InputError(f"an audit is at one size, so {size} takes one value")
    choice = read_point(family, _Choice, {"method": method} | given, "an audit is of one method")
    name = f"{family.name}.{choice.method}"
    if args.neighbours or args.distance:
        raise InputError(f"{name} has its own neighbours; --neighbours is for module:function")
    _refuse(args, ("like", "adjacency", *_OF_A_SEARCH), f"is for module:function, and not {name}")
    epsilon = 1.0 if args.epsilon is None else args.epsilon
    delta = 1e-5 if args.delta is None else args.delta
    cases = hardest(family, choice.method, epsilon, delta, sizes, **own_options(choice))
    options |= {"epsilon": epsilon, "delta": delta, "gaussian": args.gaussian}
    options["runs"] = _RUNS if args.runs is None else options["runs"]
    run = functools.partial(audit_pairs, cases, seconds=args.seconds, **options)
    return _Job(name, run, len(cases) * options["runs"], sizes=names)


def _pair_job(args: argparse.Namespace, options: dict[str, Any]) -> _Job:
    """Return the audit of the user's function, on the pair that they gave."""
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
    names = ("epsilon", "delta", "distance", "adjacency", "seconds", "gaussian")
    options |= {name: getattr(args, name) for name in names}
    if args.runs is None:
        options["runs"] = _RUNS if args.seconds is None else 2**31 - 1
    run = functools.partial(audit, function, a, b, **options)
    return _Job(args.name, lambda **more: {"yours": run(**more)}, options["runs"], args.seconds)


def _search_job(args: argparse.Namespace, options: dict[str, Any]) -> _Job:
    """Return the search for neighbours like the user's example."""
    _refuse(args, ("neighbours", "distance", "gaussian"), "does not go with --like")
    function, example = function_named(args.name), read_any(args.like)
    seconds = _SECONDS if args.seconds is None else args.seconds
    options |= {name: getattr(args, name) for name in ("epsilon", "delta", "adjacency", "workers")}
    options |= {"bounds": _bounds(args.bounds, example), "out": _folder(args, args.name)}
    options |= {"outside": not args.inside, "stop_early": not args.keep_going}
    run = functools.partial(search, function, example, seconds=seconds, **options)
    return _Job(args.name, lambda **more: {SEARCHED: run(**more)}, seconds=seconds)


def _bounds(given: list[list[float]] | None, example: np.ndarray | dict[str, np.ndarray]) -> Any:
    """Return the bounds for `search`: one pair for all, or one for each array or each column."""
    if not given or len(given) == 1:
        return given and tuple(given[0])
    if isinstance(example, dict):
        parts, kind = len(example), "arrays"
    else:
        parts, kind = example.shape[-1] if example.ndim else 1, "columns"
    if len(given) != parts:
        raise InputError(f"give --bounds once, or once for each of the {parts} {kind}")
    if isinstance(example, dict):
        return dict(zip(example, given, strict=True))
    return tuple(zip(*given, strict=True))


def _refuse(args: argparse.Namespace, names: tuple[str, ...], why: str) -> None:
    """Refuse any of these flags that was given."""
    for name in names:
        if (value := getattr(args, name)) is not None and value is not False:
            raise InputError(f"--{name.replace('_', '-')} {why}")


def _folder(args: argparse.Namespace, name: str) -> Path:
    return args.out or Path("runs", "audit", folder_name(name))


@contextlib.contextmanager
def _progress(job: _Job) -> Iterator[Callable[[int], None]]:
    """Show a progress bar in runs, or in seconds where those are the limit."""
    if job.seconds is None:
        with progress_bar(job.name, job.runs, "runs", lazy=True) as advance:
            yield advance
        return
    start, shown, total = time.monotonic(), 0, math.ceil(positive("seconds", job.seconds))

    def tick(_: int) -> None:
        nonlocal shown
        before, shown = shown, min(int(time.monotonic() - start), total)
        advance(shown - before)

    with progress_bar(job.name, total, "seconds", lazy=True) as advance:
        yield tick


def _save(out: Path, name: str, found: dict[str, Audit]) -> None:
    """Write audit.json, and the first audit's curve if it has one."""
    records = [_as_json(vars(each) | {"neighbours": pair}) for pair, each in found.items()]
    content = {"format": FORMAT, "mechanism": name, "audits": records}
    write_atomic(out / "audit.json", json.dumps(content).encode())
    if not len((worst := next(iter(found.values()))).misses):
        (out / "trade_off.png").unlink(missing_ok=True)  # an earlier audit's
        return
    from matplotlib.figure import Figure  # slow to import

    from dpjax.sweep.plots import save_figure

    figure = Figure(figsize=(9, 4.2), layout="constrained")
    for axes, log in zip(figure.subplots(1, 2), (False, True), strict=True):
        worst.draw(axes, log=log)
    shown = (
        f"ε ≥ {worst.lower_bound:.3g}" if worst.runs else f"ε = {worst.estimate:.4g} from inside"
    )
    figure.suptitle(f"{name}: {worst.verdict}, {shown}", parse_math=False)
    save_figure(figure, out / "trade_off")


def _as_json(value: object) -> object:
    """Return a value in JSON's types, in which infinity is null."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: _as_json(part) for key, part in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Path):
        return str(value)
    return None if value == math.inf else value
