"""Charging releases to data sets in the ledger, and refusing those that cost too much."""

import contextlib
import copy
import dataclasses
import datetime
import math
import os
from collections.abc import Iterator
from pathlib import Path

from dpjax.errors import InputError, positive
from dpjax.io.atomic import refuse_existing
from dpjax.privacy.guarantee import METRIC, Guarantee, compose
from dpjax.privacy.ledger import (
    Charge,
    DataSet,
    Draw,
    Ledger,
    contents_of,
    open_ledger,
    write_ledger,
)
from dpjax.privacy.sampling import REPLACE

DELTA_CAP = 1e-5  # where the number of units is secret
_SMALL_DATA_CAP = 0.01  # for so few units that 1/N is no limit
_ROUNDING = 1 + 1e-12  # so that 0.1 + 0.2 is within 0.3


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a release's data came from, as far as that is known."""

    dataset: str | None
    path: str | None
    contents: tuple[bytes, ...] = ()  # anything that a copy has too. The ledger keeps digests


@dataclasses.dataclass(frozen=True)
class Cost:
    """What a release is about to spend."""

    family: str
    method: str
    guarantee: Guarantee | None
    size: int | None = None  # the number of units


def charge(
    guarantee: Guarantee,
    *,
    dataset: str | None = None,
    file: str | os.PathLike[str] | None = None,
    budget: float | None = None,
    N: int | None = None,
) -> None:
    """Record a release from arrays in the ledger that `dpjax budget` shows.

    Call it before you publish the release. `dpjax release`, `noisyhead.fit_table` on a file and
    the stores charge themselves.

    Args:
        guarantee: The release's.
        dataset: The name of the data set that pays.
        file: Where the data came from. The data sets that it belongs to pay too.
        budget: The most ε that this data set may spend in all, from now on.
        N: The number of units, if it is public. It sets the limit on δ.

    Raises:
        InputError: If the release would pass a budget, or its δ is too large. Do not publish it.
    """
    origin = origin_of(file, dataset)
    set_budget(origin, budget)
    if not isinstance(guarantee, Guarantee):
        raise InputError(f"only a Guarantee can be charged, got {type(guarantee).__name__}")
    record(origin, Cost("python", "charge", guarantee, N))


def origin_of(file: str | os.PathLike[str] | None, dataset: str | None) -> Origin:
    """Identify data by its file's path and bytes, and by the name that its owner gives."""
    if dataset is not None:
        if not (isinstance(dataset, str) and dataset.strip() and dataset.isprintable()):
            raise InputError(f"dataset must be a name, got {dataset!r}")
        dataset = dataset.strip()
    if file is None:
        if dataset is None:
            raise InputError("data that is not in a file needs dataset=NAME to be charged to")
        return Origin(dataset, None)
    path = Path(file).expanduser().resolve()
    return Origin(dataset, str(path), contents_of(path))


def set_budget(origin: Origin, budget: float | None) -> None:
    """Put a budget on disk at once, so that it holds whatever becomes of the release."""
    if budget is None:
        return
    budget = positive("budget", budget, allow_inf=True)
    with open_ledger() as ledger:
        name, *_ = _enrol(ledger, origin)
        ledger.datasets[name].budget = budget if budget < math.inf else None
        write_ledger(ledger)


def enrol(origin: Origin) -> None:
    """Record which data sets a file belongs to, without a charge."""
    with open_ledger() as ledger:
        _enrol(ledger, origin)
        write_ledger(ledger)


def datasets_of(ledger: Ledger, origin: Origin) -> list[str]:
    """Return the names of the data sets in which this file has been seen."""
    digests = tuple(map(ledger.digest, origin.contents))
    return [name for name, each in ledger.datasets.items() if each.holds(origin.path, digests)]


def check_delta(guarantee: Guarantee | None, size: int | None, what: str = "this release") -> None:
    """Refuse a δ at which some unit's data could be published outright."""
    if guarantee is None or guarantee.adjacency == METRIC:  # a text's δ is for each token
        return
    if size is None or guarantee.adjacency != REPLACE:
        limit, reason = DELTA_CAP, "the limit where the number of records is not public"
    elif size * _SMALL_DATA_CAP < 1:
        limit, reason = _SMALL_DATA_CAP, "the limit for any release"
    else:
        limit, reason = 1 / size, f"one over the {size:,} records"
    if guarantee.delta > limit * _ROUNDING:
        raise InputError(
            f"{what} would have delta={guarantee.delta:.3g}, which is over {limit:.3g}, {reason}; "
            "choose a smaller delta. Nothing was released"
        )


def check_room(ledger: Ledger, origin: Origin, cost: Cost) -> None:
    """Refuse a release that a budget has no room for, before any work is done. Change nothing."""
    _add_charge(copy.deepcopy(ledger), origin, cost, None)


@contextlib.contextmanager
def charged(
    ledger: Ledger, origin: Origin, cost: Cost, out: Path | None = None, *draws: Draw
) -> Iterator[None]:
    """Charge a release that this block writes. The charge is on disk first, so none is lost."""
    before = copy.deepcopy(ledger)
    if out:
        refuse_existing(out)
    _add_charge(ledger, origin, cost, out)
    ledger.draws += draws
    write_ledger(ledger)
    try:
        yield
    except (InputError, OSError):
        if out and not os.path.lexists(out):  # nobody has seen it, so it cost nothing
            with contextlib.suppress(OSError):
                write_ledger(before)
        raise


def record(origin: Origin, cost: Cost) -> None:
    """Charge a release that is about to be handed over, or refuse it."""
    with open_ledger() as ledger:
        _add_charge(ledger, origin, cost, None)
        write_ledger(ledger)


def totals(charges: list[Charge]) -> list[Guarantee]:
    """Compose the guarantees of each adjacency, for whoever is one unit in each release."""
    guarantees = [charge.guarantee for charge in charges if charge.guarantee]
    adjacencies = dict.fromkeys(guarantee.adjacency for guarantee in guarantees)
    return [_total([g for g in guarantees if g.adjacency == each]) for each in adjacencies]


def _total(guarantees: list[Guarantee]) -> Guarantee:
    unit = " or ".join(dict.fromkeys(each.unit for each in guarantees))
    gaussian = [each for each in guarantees if each.mu or each.sampled]
    # Gaussian releases count at the least of their δ, so that a lax one cannot lower the total.
    least = min((each.delta for each in gaussian), default=0)
    parts = [
        dataclasses.replace(each, unit=unit, delta=least if each in gaussian else each.delta)
        for each in guarantees
    ]
    total = compose(*parts)
    assert total is not None
    return total


def _enrol(ledger: Ledger, origin: Origin) -> list[str]:
    """Enter a file in its data sets, and return their names with the one that is meant first."""
    known = datasets_of(ledger, origin)
    named = [name for name in known if ledger.datasets[name].named]
    with_path = [name for name in known if ledger.datasets[name].paths]
    name = origin.dataset or (named or with_path or [str(origin.path)])[-1]
    meant = ledger.datasets.setdefault(name, DataSet(named=False))
    meant.named |= origin.dataset is not None
    for other in known:
        if other != name and other not in named:
            _merge(ledger, other, name)
    names = list(dict.fromkeys([name, *named]))
    for each in names:
        ledger.datasets[each].add(origin.path, tuple(map(ledger.digest, origin.contents)))
    return names


def _merge(ledger: Ledger, old: str, new: str) -> None:
    """Move the files, charges and budget of a data set that had no name into another."""
    source, target = ledger.datasets.pop(old), ledger.datasets[new]
    target.add(None, tuple(source.digests))
    for path in source.paths:
        target.add(path, ())
    target.budget = min(filter(None, [source.budget, target.budget]), default=None)
    ledger.charges = [
        dataclasses.replace(charge, dataset=new) if charge.dataset == old else charge
        for charge in ledger.charges
    ]


def _add_charge(ledger: Ledger, origin: Origin, cost: Cost, out: Path | None) -> None:
    check_delta(cost.guarantee, cost.size)
    names = _enrol(ledger, origin)
    new = Charge(
        dataset=names[0],
        family=cost.family,
        method=cost.method,
        guarantee=cost.guarantee,
        source=origin.path,
        digests=tuple(map(ledger.digest, origin.contents)),
        path=str(out.absolute()) if out else None,
        time=datetime.datetime.now().astimezone().isoformat(" ", "seconds"),
    )
    for name in names:
        if (budget := ledger.datasets[name].budget) is not None:
            _check_budget(name, budget, ledger.charges_of(name), new, cost.size)
    ledger.charges.append(new)


def _check_budget(
    name: str, budget: float, earlier: list[Charge], new: Charge, size: int | None
) -> None:
    limited = f"{name} has a budget of epsilon={budget:g}"
    if new.guarantee is None:
        raise InputError(f"{limited}, and text without noise is past it; nothing was sent")
    if any(charge.guarantee is None for charge in earlier):
        raise InputError(f"{limited}, and was sent without noise before; nothing was released")
    total, *others = totals([*earlier, new])
    if others:
        raise InputError(
            f"{limited}, and {total.adjacency} and {others[0].adjacency} guarantees do not add "
            "up; nothing was released"
        )
    if total.epsilon > budget * _ROUNDING:
        spent = totals(earlier)[0] if earlier else "nothing"
        raise InputError(
            f"this release would take {name} to {total}, past its budget of epsilon={budget:g}. "
            f"It has spent {spent}; nothing was released"
        )
    check_delta(total, size, f"{limited}, and with this release it")
