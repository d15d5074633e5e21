"""The end of a sweep: its report, what it prints, and its run in W&B."""

import functools

from dpjax.sweep.compute.sweep import Outcome
from dpjax.sweep.store.folder import Store
from dpjax.sweep.store.wandb_client import (
    may_name_users_data,
    starting,
    warn_if_kept_offline,
)


def publish(outcome: Outcome, is_command: bool) -> int:
    """Write the folder's report, and log to W&B. Returns 1 if the summary stage failed."""
    request, store = outcome.request, Store(outcome.request.out)
    if not store.ids():
        return 0
    # W&B gets the whole folder, which may hold the points of earlier commands.
    has_users_data = request.is_users_experiment or _holds_users_data(store)
    options = request.engine.wandb_options(has_users_data)
    warn_if_kept_offline(request.engine.wandb, options)
    with starting(options, request.name, is_command, now=outcome.is_new) as process:
        from dpjax.sweep.report.upload import track, track_sweep  # pandas and matplotlib are slow
        from dpjax.sweep.report.write import write_report

        report = write_report(store, request.experiment.summary)
        report.warn()
        if is_command:
            print(report.text())
        content = functools.partial(track_sweep, report, outcome.points)
        track(request.out, options, outcome.is_new, content, is_command, process)
    return report.status


def _holds_users_data(store: Store) -> bool:
    headers = (stored[1] for stored in map(store.read, store.ids()) if stored)
    return any(
        header["inputs"] or header.get("sources") or may_name_users_data(header["config"])
        for header in headers
    )
