"""Finding claims, ours and a user's, and the sweep that each one asks for."""

import dataclasses
import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dpjax import settings
from dpjax.errors import InputError, unknown
from dpjax.falsify.claim import OURS, Claim
from dpjax.io.code import import_file
from dpjax.sweep import Experiment
from dpjax.sweep.engine import Engine
from dpjax.sweep.experiment import OUR_EXPERIMENTS, load_ours
from dpjax.sweep.grid import Request, build_request, check_spec, config_keys, read_spec
from dpjax.sweep.options import is_option

RUN_KEYS = ("out", "trials", "quick", "control")
CONTROL = ".control"  # a control's verdict is not the claim's, so it has a name of its own


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    claim: Claim
    experiment: Experiment
    source: Path
    module: str  # by which a launched process finds the experiment

    @property
    def keys(self) -> list[str]:
        return list(config_keys(self.experiment))

    def takes(self, key: str) -> bool:
        return key in self.keys or bool(
            self.experiment.family and (is_option(key) or key == "method")
        )

    def as_run(self, given: Mapping[str, str]) -> Claim:
        """Return the claim, marked as ours if these settings may leave the paper's hypotheses."""
        if is_on("control", given):
            return dataclasses.replace(self.claim, kind=OURS, caveat="")
        if any(self.takes(key) for key in given.keys() - {"seed"}):
            caveat = self.claim.caveat and f"At its own settings: {self.claim.caveat}"
            return dataclasses.replace(self.claim, kind=OURS, caveat=caveat)
        return self.claim


def is_on(switch: str, given: Mapping[str, str]) -> bool:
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
