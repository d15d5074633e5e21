"""`dpjax falsify`: find the claims, run each one's sweep, judge it, and gather the verdicts."""

import dataclasses
import importlib
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dpjax import settings
from dpjax.errors import InputError, unknown
from dpjax.falsify.claim import CONTROL, OURS, Claim, deciding
from dpjax.io.code import import_file
from dpjax.sweep import Experiment, devices
from dpjax.sweep.engine import Engine, read_engine
from dpjax.sweep.experiment import OUR_EXPERIMENTS, load_ours
from dpjax.sweep.grid import Request, build_request, check_spec, config_keys, is_option, read_spec
from dpjax.sweep.points import Failure
from dpjax.sweep.running import (
    Checked,
    check,
    complete,
    list_failures,
    reads_users_data,
    save_tracebacks,
)
from dpjax.sweep.wandb import track, warn_if_kept_offline

if TYPE_CHECKING:
    from dpjax.sweep.results import Results

RUN_KEYS = ("out", "trials", "quick", "control")


@dataclasses.dataclass(frozen=True)
class Case:
    """A claim that has been loaded, with the experiment that tests it."""

    name: str
    claim: Claim
    experiment: Experiment
    source: Path
    module: str  # by which a launched process finds the experiment

    @property
    def keys(self) -> list[str]:
        return list(config_keys(self.experiment))

    def takes(self, key: str) -> bool:
        """Return whether this claim's experiment has the key."""
        is_a_methods = is_option(key) or key == "method"
        return key in self.keys or (is_a_methods and self.experiment.family is not None)

    def as_run(self, given: Mapping[str, str]) -> Claim:
        """Return the claim, marked as ours if these settings may leave the paper's hypotheses."""
        if is_on("control", given):
            return dataclasses.replace(self.claim, kind=OURS, caveat="")
        if any(self.takes(key) for key in given.keys() - {"seed"}):
            caveat = self.claim.caveat and f"At its own settings: {self.claim.caveat}"
            return dataclasses.replace(self.claim, kind=OURS, caveat=caveat)
        return self.claim


def is_on(switch: str, given: Mapping[str, str]) -> bool:
    """Return whether a switch such as `quick` was given as true."""
    return bool(settings.coerce(switch, given.get(switch, False), bool))


def request_for(
    case: Case, config_dir: Path | None, engine: Engine, given: Mapping[str, str], out: Path
) -> Request:
    """Return the claim's sweep, changed in turn by `quick`, `control` and the given settings."""
    claim, where = case.claim, str(case.source)
    content: dict[str, Any] = {
        "description": claim.statement,
        "module": case.module,
        "trials": claim.trials,
        **{name: dict(getattr(claim, name)) for name in ("grid", "vary")},
        "quick": {},
    }
    for switch in ("quick", "control"):
        if is_on(switch, given):
            content["quick"] |= getattr(claim, switch)
    spec = check_spec(read_spec(content, where), case.experiment, where)
    own = {key: text for key, text in given.items() if case.takes(key) or key == "trials"}
    own |= {"quick": "true", "out": str(out / case.name)}
    request = build_request(case.name, config_dir, case.experiment, case.source, spec, engine, own)
    for key, values in request.grid.items():
        if len(values) > 1 and not isinstance(claim.grid.get(key), list):
            raise InputError(f"{case.name} is judged at one value of {key}; run it once for each")
    return dataclasses.replace(request, quick=is_on("quick", given))


def find_cases(words: Sequence[str], config_dir: Path | None) -> list[Case]:
    """Load the claims that `words` name singly or by family, or else all of them."""
    ours: dict[str, str] = importlib.import_module(OUR_EXPERIMENTS).CLAIMS
    theirs: dict[str, Path] = {}
    for path in sorted(config_dir.absolute().glob("claims/[!._]*.py")) if config_dir else []:
        name = path.stem.replace("_", ".", 1)  # claims/a_b_c.py is the claim a.b_c
        if name in ours:
            raise InputError(f"{path} has the name of a built-in claim; rename it")
        theirs[name] = path
    known, names = [*ours, *theirs], []
    for word in words:
        found = [name for name in known if word in (name, name.partition(".")[0])]
        if not found:
            families = dict.fromkeys(name.partition(".")[0] for name in known)
            error = unknown("claim", word, [*families, *known])
            raise InputError(f"{error} (your own is claims/FAMILY_NAME.py, under --config-dir)")
        names += found
    return [
        _our_case(name, ours[name]) if name in ours else _users_case(name, theirs[name])
        for name in dict.fromkeys(names or known)
    ]


def _our_case(name: str, place: str) -> Case:
    claim, source = load_ours(place)
    return Case(name, claim, claim.experiment, source, module=name)


def _users_case(name: str, source: Path) -> Case:
    code = import_file(source)
    claim, experiment = getattr(code, "claim", None), getattr(code, "experiment", None)
    if not (isinstance(claim, Claim) and isinstance(experiment, Experiment)):
        raise InputError(
            f"{source} must define experiment = dpjax.sweep.Experiment(...) "
            "and claim = dpjax.falsify.Claim(...)"
        )
    if claim.experiment not in (None, experiment):
        raise InputError(f"{source}: its claim names another experiment than the file's own")
    return Case(name, claim, experiment, source, module=f"claims/{source.stem}")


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

    from dpjax.falsify import verdicts  # matplotlib is slow to import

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
    if tracked := verdicts.report(out, names):
        has_users_data = any(
            reads_users_data(sweep.request, sweep.points) for own in sweeps for sweep in own
        )
        options = engine.wandb_options(has_users_data)
        warn_if_kept_offline(engine.wandb, options)
        track(out, options, is_new, lambda: tracked)
    return status


def _results(sweep: Checked) -> "Results":
    """Return the results of this sweep's own points, without others in its folder."""
    from dpjax.sweep.results import Results

    return Results(sweep.request.out, [point.id for point in sweep.points])
