"""Sweeps from Python. They run in the caller's process, and change none of its settings."""

import contextlib
import inspect
import numbers
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dpjax import settings
from dpjax.errors import InputError, as_path, real
from dpjax.io.code import PYTHON, Provided, looking_in, providing
from dpjax.sweep import solving
from dpjax.sweep.comparison import Comparison, compare_results, two_methods
from dpjax.sweep.experiment import Experiment
from dpjax.sweep.functions import as_experiment, flattened, name_of, with_names
from dpjax.sweep.grid import PREFIX, Request, config_keys, read_request
from dpjax.sweep.points import definition_hash
from dpjax.sweep.results import Results
from dpjax.sweep.reuse import watching_modules
from dpjax.sweep.running import Outcome, check, publish, run_sweep

Folder = str | os.PathLike[str]
Runnable = str | Experiment | Callable[..., Any]


def run(experiment: Runnable, /, **given: Any) -> Results:
    """Run or resume a sweep, and write its report.

    A point that fails stops no other. Its error is raised at the end, and the rest are saved.

    Args:
        experiment: A name from `dpjax list`, an `Experiment`, or a function `(key, **keys)` that
            returns a number or a dict of them.
        **given: The command line's keys, each with a value or a list, such as `N=[1000, 4000]`,
            `trials` and `out`. A method may be a function. `options` and `wandb` are dicts.
            `config_dir` is your folder of experiments, and `jit=True` batches a function's trials.

    Returns:
        The points that were asked for. `load` gives all that the folder holds.

    Examples:
        >>> import tempfile, jax
        >>> from dpjax import sweep
        >>> def spread(key, N=10):
        ...     return {"error": jax.random.normal(key, (N,)).mean() ** 2}
        >>> out = tempfile.mkdtemp()
        >>> results = sweep.run(spread, N=[10, 100], trials=8, out=out, wandb={"mode": "disabled"})
        >>> results.points["N"].tolist(), len(results.rows())
        ([10, 100], 16)
    """
    with _request(experiment, given) as request:
        if request.engine.search:
            raise InputError("from Python, hydra/sweeper=optuna is dpjax.sweep.tune")
        return _results(run_sweep(check(request), _call("run", request)))


def load(folder: Folder) -> Results:
    """Open a sweep's folder. It runs none of the sweep's code.

    Args:
        folder: The sweep's `out`.

    Returns:
        All its points.
    """
    return Results(folder)


def compare(a: Results | Folder, *others: Any, metric: str | None = None) -> Comparison:
    """Compare two sweeps, `compare(A, B)`, or two methods, `compare(A, mine, "noisyhead")`.

    Trials with the same number share their data, so the intervals are for paired differences.

    Args:
        a: Results, or their folder.
        *others: The second sweep, or two of the first's methods. If it has just two, none.
        metric: By default those that the experiment plots.

    Returns:
        The differences and ratios, for each pair of points with the same settings.
    """
    sweeps = [a, *others] if len(others) == 1 else [a]
    sides = [each if isinstance(each, Results) else load(each) for each in sweeps]
    if len(sides) == 1:
        known = set(sides[0].points.get(sides[0].method_key or "method", []))
        names = [each if isinstance(each, str) else _name_among(each, known) for each in others]
        sides = two_methods(sides[0], names)
    return compare_results(sides[0], sides[1], metric)


def tune(
    experiment: Runnable,
    /,
    *,
    search: Mapping[str, Any] | None = None,
    metric: str | None = None,
    maximize: bool | None = None,
    candidates: int | None = None,
    search_trials: int | None = None,
    **given: Any,
) -> Results:
    """Search each method's options, with equal effort for each, and score the best on new trials.

    Each method is tuned at each point of the grid. Tuning on your own file is not private.

    Args:
        experiment: As for `run`.
        search: For an option or a key, a list of choices or a range `(low, high)`. A positive range
            that spans a factor of 10 is searched on a log scale. A method that reads none of these
            has its real-valued options searched, however far from their defaults.
        metric: By default that of the experiment's first plot.
        maximize: By default only for a metric with a name such as `accuracy` or `f1`.
        candidates: The most for each method and point. By default 40 for each option, or 20 for
            each range in `search`.
        search_trials: For each candidate; by default `trials`, which is for the final score.
        **given: As for `run`.

    Returns:
        The winners' points. Their `found` has the best options.
    """
    with warnings.catch_warnings():  # Optuna is slow to import, and asks a notebook for widgets
        warnings.filterwarnings("ignore", "IProgress not found")
        from dpjax.sweep import tuning

    plan = tuning.Plan(metric, maximize, candidates, search_trials)
    with _request(experiment, given, search) as request:
        return _results(tuning.tune(request, plan, _call("tune", request), search or ()))


def solve(
    experiment: Runnable,
    key: str,
    /,
    *,
    metric: str | None = None,
    at_most: float | None = None,
    at_least: float | None = None,
    between: tuple[float, float] | None = None,
    resolution: float = 0.05,
    **given: Any,
) -> Results:
    """Find the least N, ε or other number at which a metric's mean meets a target.

    Args:
        experiment: As for `run`.
        key: What to solve for. The metric must improve as it grows.
        metric: By default that of the experiment's first plot.
        at_most: The target, for an error.
        at_least: The target, for a score.
        between: The range to look in; by default from 1/16 to 8 times the experiment's values.
        resolution: The relative step between the values that it may try.
        **given: As for `run`. It solves at each point of this grid.

    Returns:
        The points that were tried. Their `found` has the answers, with 95% intervals.
    """
    if between is not None and not isinstance(between, (tuple, list)):
        raise InputError(f"between must be (low, high), got {between!r}")
    question = solving.Question(key, metric, at_most, at_least, resolution)
    with _request(experiment, given, None if between is None else {key: tuple(between)}) as request:
        return _results(solving.solve(request, question, _call("solve", request)))


@contextlib.contextmanager
def _request(
    experiment: Runnable, arguments: dict[str, Any], ranges: Mapping[str, Any] | None = None
) -> Iterator[Request]:
    """Yield the request that a call's arguments make, while its functions can be found by name."""
    folder, jit = arguments.pop("config_dir", None), arguments.pop("jit", None)
    folder = None if folder is None else as_path("config_dir", folder)
    if not (callable(experiment) or isinstance(experiment, (str, Experiment))):
        raise InputError(
            f"an experiment is a name, an Experiment or a function, got {experiment!r}"
        )
    if jit is not None and not callable(experiment):
        raise InputError("jit is for an experiment that is a plain function")
    with looking_in(folder, tidy=True), watching_modules():
        known = experiment if isinstance(experiment, Experiment) else None
        if isinstance(experiment, str):
            known = read_request(
                {"experiment": experiment, "wandb.mode": "disabled"}, folder
            ).experiment
        given = flattened(arguments)
        if not isinstance(ranges, Mapping | None):
            raise InputError("search must be a dict from a name to (low, high) or to a list")
        for name, span in (ranges or {}).items():
            is_key = not known or not known.family or name in config_keys(known) or "." in name
            if (key := name if is_key else PREFIX + name) in given:
                raise InputError(f"{name} is searched, and is also given a value")
            given |= flattened({key: _interval(name, span) if isinstance(span, tuple) else span})
        methods = ("method", known.method_key if known else "method")
        given, values = with_names(given, known.family if known else None, methods, known is None)
        if isinstance(experiment, Experiment):
            name = PYTHON + name_of(experiment.trial)
            values[name] = Provided(experiment, definition_hash(experiment))
        elif isinstance(experiment, str):
            name = experiment
        else:
            name = PYTHON + name_of(experiment)
            with providing(values):
                values[name] = as_experiment(experiment, given, bool(jit))
        with providing(values):
            yield read_request(given | {"experiment": name}, folder)


def _interval(name: str, ends: tuple[Any, ...]) -> settings.Interval:
    if len(ends) != 2:
        raise InputError(f"the range of {name} is (low, high); give choices as a list")
    low, high = (int(x) if isinstance(x, numbers.Integral) else real(name, x) for x in ends)
    return settings.Interval(low, high, log=0 < 10 * low <= high).checked(name)


def _name_among(method: Callable[..., Any], known: set[str]) -> str:
    """Return the name under which a sweep stored this function."""
    name = name_of(method)
    is_ours = inspect.unwrap(getattr(method, "func", method)).__module__.startswith("dpjax.")
    return f"my_{name}" if f"my_{name}" in known and not is_ours else name


def _call(function: str, request: Request) -> str:
    """Describe a call from Python for the report, which otherwise shows the command."""
    lists = request.grid | request.vary
    shown = [f"{key}={','.join(map(str, lists[key]))}" for key in lists if key in request.given]
    return f"dpjax.sweep.{function}: {' '.join([request.name, *shown])} trials={request.trials}"


def _results(outcome: Outcome) -> Results:
    """Write the report, and return the results or raise the first failure."""
    publish(outcome, is_command=False)
    if failures := outcome.failures:
        first = failures[0]
        raise RuntimeError(
            f"{len(failures)} points failed, and the others are in {outcome.request.out}. "
            f"The first is {first.point}: {first.message}\n{first.trace}"
        )
    return Results(outcome.request.out, outcome.points)
