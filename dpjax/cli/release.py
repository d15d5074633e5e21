"""`dpjax release`: one draw with a secret key, saved with its guarantee."""

import dataclasses
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dpjax import attention, memory, noisyhead, settings
from dpjax.cli.budget import summary
from dpjax.cli.point import read_point
from dpjax.cli.release_attention import (
    AttentionKeys,
    for_examples,
    release_attention,
    with_method,
)
from dpjax.errors import InputError, unknown
from dpjax.io.atomic import check_writable, refuse_existing
from dpjax.memory import files as memory_file
from dpjax.memory.plan import radius
from dpjax.noisyhead.files import TableKeys
from dpjax.noisyhead.tables import fit_tasks
from dpjax.noisyhead.tasks import read_tasks
from dpjax.privacy import Family, Mechanism, Method, fresh_key, save
from dpjax.privacy.accounting import check_budget
from dpjax.privacy.ledger import (
    Cost,
    Origin,
    charged,
    check_room,
    open_ledger,
    origin_of,
    set_budget,
)
from dpjax.sweep.experiment import own_options

log = logging.getLogger("dpjax")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Shared:
    epsilon: float
    delta: float
    out: Path
    dataset: str | None = None
    budget: float | None = None
    options: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _NoisyHead(_Shared, TableKeys):
    method: str = "mixed"
    L: int | None = None
    N: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Attention(_Shared, AttentionKeys):
    pass


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Memory(_Shared, memory_file.FileKeys):
    method: str = "ratio"
    beta: float | None = None
    r: float | None = None
    T: int = 3
    public_queries: bool = False


def release(family: str, arguments: Sequence[str]) -> str:
    """Save the release that `key=value` arguments ask for, and say what it promises."""
    given: Mapping[str, str] = settings.split_arguments(arguments)
    _keep_budget(given)
    if family not in _FAMILIES:
        raise unknown("family", family, _FAMILIES)
    methods, kind, make = _FAMILIES[family]
    given = for_examples(given) if kind is _Attention else given
    config = _read(methods, kind, given)
    origin, size = origin_of(config.data, config.dataset), None

    def method(problem: Any, **_: object) -> Mechanism:  # its options are in the config
        nonlocal config, size
        if isinstance(config, _Attention) and "method" not in given:
            config = with_method(config, problem)
        size = problem.N
        return _private(methods, config, problem, origin)

    made, said = make(config, method)
    with open_ledger() as ledger:
        with charged(ledger, origin, Cost(family, config.method, made.guarantee, size), config.out):
            save(config.out, made)
        name = ledger.charges[-1].dataset
    log.info("The release is charged to %s.", name)
    said += f"\n{summary(ledger, name)}"
    if config.method not in methods.methods:
        said += f"\nThe guarantee is what {config.method} states; dpjax audit {family} tests it."
    return said


def _keep_budget(given: Mapping[str, str]) -> None:
    """Record the budget before any other key is read, since any of them may be refused."""

    def value(key: str, kind: type) -> Any:
        first, *more = settings.parse_values(key, given.get(key, "null"), kind)
        if more:
            raise InputError(f"a release is one draw, so {key} takes one value, got {given[key]}")
        return settings.coerce(key, first, kind, optional=True)

    if "budget" in given and given.keys() & {"data", "dataset"}:
        set_budget(origin_of(value("data", Path), value("dataset", str)), value("budget", float))


def _private(family: Family, config: Any, problem: Any, origin: Origin) -> Mechanism:
    """Build the method, unless it promises less than was asked or the budget has no room for it."""
    built = family.build(config.method, problem, **own_options(config))
    if (promise := built.guarantee) is None:
        raise InputError(f"method {config.method} has no guarantee, so it cannot be released")
    if promise.epsilon > config.epsilon or promise.delta > config.delta:
        raise InputError(f"method {config.method} gives only {promise}; nothing was saved")
    with open_ledger() as ledger:
        check_room(ledger, origin, Cost(family.name, config.method, promise, problem.N))
    return built


def _attention(config: _Attention, method: Method) -> tuple[Any, str]:
    made, said = release_attention(config, method)
    return made, f"Saved {config.out}: {made.guarantee}.\n{said}"


def _memory(config: _Memory, method: Method) -> tuple[Any, str]:
    bank, queries = config.read(guess=False)
    if queries is None:
        raise InputError(
            f"{config.data} holds no queries; give queries=FILE. They are published as they are, "
            "so they must not come from the bank"
        )
    r = 1.0 if config.beta is None and config.r is None else radius(config.beta, config.r)
    facts = {key: getattr(config, key) for key in ("epsilon", "delta", "T", "public_queries")}
    made = memory.retrieve(fresh_key(), bank, queries, method=method, r=r, **facts)
    memory_file.note_radius(bank, queries, r)
    return made, (
        f"Saved {config.out}: {made.guarantee}, for all {len(queries)} queries together.\n"
        f"It holds the answers to them at r={r:g}. "
        f"The queries, r and the bank's shape, {bank.shape}, are treated as public."
    )


def _noisyhead(config: _NoisyHead, method: Method) -> tuple[Any, str]:
    facts = {key: getattr(config, key) for key in ("epsilon", "delta", "L", "N")}
    tasks = read_tasks(config.data, **config.table_arguments(), guess=False)
    head = fit_tasks(fresh_key(), tasks, method=method, **facts)
    assert head.columns is not None
    size = "N" if config.N else "the number of tasks"
    return head, (
        f"Saved {config.out}: {head.guarantee}.\n"
        f"It predicts {head.columns.target} from {', '.join(head.columns.features)}. "
        f"These names, the bounds and {size} are treated as public."
    )


_FAMILIES: dict[str, tuple[Family, type, Callable[[Any, Method], tuple[Any, str]]]] = {
    "noisyhead": (noisyhead.FAMILY, _NoisyHead, _noisyhead),
    "attention": (attention.FAMILY, _Attention, _attention),
    "memory": (memory.FAMILY, _Memory, _memory),
}


def _read(family: Family, kind: type, given: Mapping[str, str]) -> Any:
    """The config, after the checks that every family's release shares."""
    if "seed" in given:
        raise InputError("a release takes no seed: whoever knew it could remove the noise")
    config = read_point(family, kind, given, "a release is one draw")
    if check_budget(config.epsilon, config.delta)[0] == math.inf:
        raise InputError("epsilon=inf means no noise and no guarantee, so it cannot be released")
    refuse_existing(config.out)
    check_writable(config.out)
    return config
