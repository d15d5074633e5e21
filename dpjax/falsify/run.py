"""`dpjax falsify`: run each claim's sweep, judge it, and gather the verdicts."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dpjax import settings
from dpjax.errors import InputError, unknown
from dpjax.falsify.catalog import CONTROL, RUN_KEYS, find_cases, is_on, request_for
from dpjax.falsify.claim import deciding
from dpjax.sweep import devices
from dpjax.sweep.engine import read_engine
from dpjax.sweep.points import Failure
from dpjax.sweep.running import (
    Checked,
    check,
    complete,
    list_failures,
    reads_users_data,
    save_tracebacks,
)
from dpjax.sweep.wandb import warn_if_kept_offline

if TYPE_CHECKING:
    from dpjax.sweep.results import Results


def falsify(words: Sequence[str], config_dir: Path | None, only_list: bool) -> int:
    """Run and judge the claims. Return 1 if one could not be judged, and else 0."""
    devices.configure()
    arguments = [word for word in words if "=" in word]
    cases = find_cases([word for word in words if "=" not in word], config_dir)
    if only_list:
        for case in cases:
            print(f"{case.name}: {case.claim.statement}")
            print(f"  keys: {', '.join(case.keys)}\n  kind: {case.claim.kind}")
        return 0
    engine, _, given = read_engine(settings.split_arguments(arguments), config_dir)
    if engine.search:
        raise InputError("a claim is judged at its own settings; hydra/sweeper must be basic")
    known = [*RUN_KEYS, *(key for case in cases for key in case.keys)]
    for key in given:
        if key not in known and not any(case.takes(key) for case in cases):
            raise unknown("key", key, known)
    out = settings.coerce("out", given.get("out", "runs/claims"), Path)

    # pandas and matplotlib are slow to import.
    from dpjax.falsify import page, verdicts
    from dpjax.sweep.wandb import track

    verdicts.check_folder(out, [case.name for case in cases])
    # Only the claim's verdict at the same settings shows whether its control flips it.
    is_control = is_on("control", given)
    plain = {key: text for key, text in given.items() if key != "control"}
    runs = [plain, given] if is_control else [given]
    sweeps = [
        [check(request_for(case, config_dir, engine, each, out)) for each in runs] for case in cases
    ]
    names = [case.name + CONTROL if is_control else case.name for case in cases]
    status, is_new = 0, False
    for case, name, checked in zip(cases, names, sweeps, strict=True):
        own = [f"{key}={text}" for key, text in given.items() if case.takes(key) or key in RUN_KEYS]
        folder = ["--config-dir", str(config_dir)] if config_dir else []
        command = shlex.join(["dpjax", "falsify", *folder, case.name, *own])  # for this one alone
        changed = " ".join(word for word in own if not word.startswith("out="))
        failures = []
        for sweep in checked:
            computed, failed = complete(sweep, command)
            is_new |= computed
            failures += failed
        try:
            if not failures:
                claim, control_of = case.as_run(given), None
                if is_control:
                    control_of = deciding(verdicts.judge(claim, _results(checked[0]))).verdict
                results = _results(checked[-1])
                verdicts.record(out, name, claim, results, command, changed, control_of)
        except Exception as error:
            failures = [Failure.of(f"judging {case.name}", error)]
        if failures:
            save_tracebacks(out / case.name, failures)
            status |= list_failures(failures, out / case.name)
            verdicts.forget(out, name)
    if tracked := page.report(out, names):
        has_users_data = any(
            reads_users_data(sweep.request, sweep.points) for own in sweeps for sweep in own
        )
        options = engine.wandb_options(has_users_data)
        warn_if_kept_offline(engine.wandb, options)
        track(out, options, is_new, lambda: tracked)
    return status


def _results(sweep: Checked) -> "Results":
    from dpjax.sweep.results import Results

    return Results(sweep.request.out, [point.id for point in sweep.points])
