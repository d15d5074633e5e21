"""The ledger: the owner's private record of each data set's files, budget and releases.

A release is charged to its data sets here, and refused if it costs too much.
"""

import contextlib
import copy
import dataclasses
import datetime
import hashlib
import hmac
import json
import math
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from dpjax.errors import InputError, as_path, count, positive
from dpjax.io.atomic import refuse_existing, sync_folder, write_atomic
from dpjax.io.content import GZIP, read_bytes
from dpjax.privacy.guarantee import METRIC, Guarantee, compose
from dpjax.privacy.sampling import REPLACE

_FORMAT = 3

DELTA_CAP = 1e-5  # where the number of units is secret
_SMALL_DATA_CAP = 0.01  # for so few units that 1/N is no limit
_ROUNDING = 1 + 1e-12  # so that 0.1 + 0.2 is within 0.3


@dataclasses.dataclass(frozen=True)
class Draw:
    """One noisy text, with its digest and the clean text's, so that it can be used again."""

    document: str  # a keyed digest, since a plain hash would let a guess be checked
    release: str
    embeddings: str
    method: str
    epsilon: float
    cap: float | None
    path: str | None


@dataclasses.dataclass(frozen=True)
class Charge:
    """What one release cost. Text that was sent without noise has no guarantee."""

    dataset: str
    family: str
    method: str
    guarantee: Guarantee | None
    source: str | None = None  # the data's file
    digests: tuple[str, ...] = ()  # of its content
    path: str | None = None  # the release's file
    time: str | None = None


@dataclasses.dataclass
class DataSet:
    """The files that hold the same people, known by their paths and by their content."""

    named: bool  # by its owner; otherwise it goes by its first path
    paths: list[str] = dataclasses.field(default_factory=list)
    digests: list[str] = dataclasses.field(default_factory=list)
    budget: float | None = None

    def holds(self, path: str | None, digests: tuple[str, ...]) -> bool:
        """Tell whether a file with this path or this content has been seen here."""
        return path in self.paths or any(digest in self.digests for digest in digests)

    def add(self, path: str | None, digests: tuple[str, ...]) -> None:
        """Add a file's path and digests, unless they are here already."""
        if path is not None and path not in self.paths:
            self.paths.append(path)
        self.digests += [digest for digest in digests if digest not in self.digests]


@dataclasses.dataclass
class Ledger:
    """Every data set, charge and noisy text. `secret` is the key of the digests."""

    secret: str
    draws: list[Draw] = dataclasses.field(default_factory=list)
    charges: list[Charge] = dataclasses.field(default_factory=list)
    datasets: dict[str, DataSet] = dataclasses.field(default_factory=dict)

    def digest(self, content: bytes | np.ndarray) -> str:
        """Return the keyed digest of some bytes, or of a text's tokens."""
        if not isinstance(content, bytes):
            content = np.asarray(content, "<i4").tobytes()
        return hmac.new(self.secret.encode(), content, hashlib.sha256).hexdigest()[:32]

    def charges_of(self, name: str) -> list[Charge]:
        """Return the charges to a data set, and those to any of its files under another name."""
        dataset = self.datasets[name]
        return [
            charge
            for charge in self.charges
            if charge.dataset == name or dataset.holds(charge.source, charge.digests)
        ]


def contents_of(path: Path) -> tuple[bytes, ...]:
    """Hash a file's bytes, and what it unpacks to. One that is absent or empty gives nothing."""
    if not (path.is_file() and path.stat().st_size):
        return ()
    with path.open("rb") as opened:
        is_packed = opened.peek(len(GZIP)).startswith(GZIP)
        hashes = [hashlib.file_digest(opened, "sha256").digest()]
    if is_packed:
        with contextlib.suppress(InputError):  # it is refused where it is read
            hashes.append(hashlib.sha256(read_bytes(path)).digest())
    return tuple(hashes)


def state_folder() -> Path:
    """Return the ledger's folder. It is no cache: deleting it forgets every budget."""
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    if not home.is_absolute():  # each working folder would have a ledger, and budgets, of its own
        raise InputError(f"XDG_STATE_HOME must be a full path, got {home}")
    (home / "dpjax").mkdir(0o700, parents=True, exist_ok=True)
    return home / "dpjax"


@contextlib.contextmanager
def open_ledger() -> Iterator[Ledger]:
    """Read the ledger and hold its lock, so that releases are charged one after the other."""
    path = state_folder() / "ledger.json"
    with filelock.FileLock(path.with_suffix(".lock")):
        yield _read(path) if path.exists() else Ledger(secrets.token_hex(32))


def write_ledger(ledger: Ledger) -> None:
    """Put an open ledger on disk, so that it outlasts a power cut."""
    content = {"format": _FORMAT} | dataclasses.asdict(ledger)
    write_atomic(state_folder() / "ledger.json", json.dumps(content).encode())
    sync_folder(state_folder())


def private_words(text: str) -> np.ndarray:
    """Return a seed of two 32-bit words, which is fixed for a text and secret to this ledger."""
    with open_ledger() as ledger:
        if not (state_folder() / "ledger.json").exists():  # its secret must last
            write_ledger(ledger)
        content = b"stand-ins\0" + text.encode(errors="replace")
        return np.frombuffer(hmac.digest(ledger.secret.encode(), content, "sha256")[:8], np.uint32)


def _read(path: Path) -> Ledger:
    """Read a ledger of any version."""
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] > _FORMAT:
            raise InputError(f"{path} has a newer format; upgrade dpjax")
        ledger = Ledger(saved["secret"], [Draw(**draw) for draw in saved["draws"]])
        if saved["format"] == 1:
            _fill_from_version_1(ledger)
        elif saved["format"] == 2:
            _fill_from_version_2(ledger, saved)
        else:
            ledger.charges = [_charge_from(entry) for entry in saved["charges"]]
            ledger.datasets = {name: DataSet(**entry) for name, entry in saved["datasets"].items()}
        return ledger
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(
            f"{path} is damaged; restore it, or move it away to forget all that was spent"
        ) from None


def _charge_from(entry: dict[str, Any]) -> Charge:
    guarantee = entry["guarantee"] and Guarantee(**entry["guarantee"])
    fields: dict[str, Any] = entry | {"guarantee": guarantee, "digests": tuple(entry["digests"])}
    return Charge(**fields)


def _fill_from_version_1(ledger: Ledger) -> None:
    """Make a charge of each draw. Version 1 knew only texts, and those by their digests alone."""
    for draw in ledger.draws:
        name, digests = _name_in_version_1(draw.document), (draw.document,)
        guarantee = Guarantee(draw.epsilon, 0.0, "unit of embedding distance", METRIC)
        ledger.charges.append(
            Charge(name, "text", draw.method, guarantee, digests=digests, path=draw.path)
        )
        ledger.datasets[name] = DataSet(named=False, digests=[draw.document])


def _fill_from_version_2(ledger: Ledger, saved: dict[str, Any]) -> None:
    """Gather each data set's files from its charges. Version 2 had digests only of texts."""
    from_version_1 = {_name_in_version_1(draw.document): draw.document for draw in ledger.draws}
    for entry in saved["charges"]:
        name = entry["dataset"]
        document = entry.pop("document") or from_version_1.get(name)
        charge = _charge_from(entry | {"digests": [document] if document else []})
        ledger.charges.append(charge)
        named = name != charge.source and name not in from_version_1
        ledger.datasets.setdefault(name, DataSet(named)).add(charge.source, charge.digests)
    for dataset in ledger.datasets.values():
        for path in dataset.paths:
            with contextlib.suppress(OSError):  # then its path alone identifies it
                dataset.add(path, tuple(map(ledger.digest, contents_of(Path(path)))))
    for name, budget in saved["budgets"].items():
        ledger.datasets.setdefault(name, DataSet(named=True)).budget = float(budget)


def _name_in_version_1(document: str) -> str:
    return f"text {document[:12]}"


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a release's data came from: a named data set, a file, or both."""

    dataset: str | None
    path: str | None
    contents: tuple[bytes, ...] = ()  # what identifies a copy, such as the hash of its bytes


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
    record(origin, Cost("python", "charge", guarantee, None if N is None else count("N", N)))


def origin_of(
    file: str | os.PathLike[str] | None, dataset: str | None, *, is_text: bool = False
) -> Origin:
    """Identify data by its file's path and bytes, and by the name that its owner gives.

    A pipe has a new path each time, and can be read only once. So it needs a name, unless it holds
    a text, which is also known by its tokens.
    """
    if dataset is not None:
        if not (isinstance(dataset, str) and dataset.strip() and dataset.isprintable()):
            raise InputError(f"dataset must be a name, got {dataset!r}")
        dataset = dataset.strip()
    path = None if file is None else as_path("file", file)
    if path is None or ((path.is_fifo() or path.is_socket()) and not is_text):
        if dataset is None:
            raise InputError("data that is not in a file needs dataset=NAME to be charged to")
        return Origin(dataset, None)
    path = path.resolve()
    return Origin(dataset, str(path), contents_of(path))


def set_budget(origin: Origin, budget: float | None) -> None:
    """Save a budget at once, so that it holds even if the release is then refused."""
    if budget is None:
        return
    budget = positive("budget", budget, allow_inf=True)
    with open_ledger() as ledger:
        name, *_ = _enrol(ledger, origin)
        ledger.datasets[name].budget = budget if budget < math.inf else None
        write_ledger(ledger)


def enrol(origin: Origin) -> list[str]:
    """Record which data sets a file belongs to, without a charge, and return their names."""
    with open_ledger() as ledger:
        names = _enrol(ledger, origin)
        write_ledger(ledger)
    return names


def extend_charge(identity: bytes, origin: Origin) -> None:
    """Make a store's charge count for data that is added to it, or refuse if over a budget."""
    with open_ledger() as ledger:
        store, names = ledger.digest(identity), _enrol(ledger, origin)
        for place, old in enumerate(ledger.charges):
            if store not in old.digests:
                continue
            for name in names:
                earlier, budget = ledger.charges_of(name), ledger.datasets[name].budget
                if budget is not None and old not in earlier:
                    _check_budget(name, budget, earlier, old, None)
            digests = dict.fromkeys([*old.digests, *map(ledger.digest, origin.contents)])
            ledger.charges[place] = dataclasses.replace(old, digests=tuple(digests))
        for name in names:
            ledger.datasets[name].add(None, (store,))
        write_ledger(ledger)


def datasets_of(ledger: Ledger, origin: Origin) -> list[str]:
    """Return the names of the data sets in which this file has been seen."""
    digests = tuple(map(ledger.digest, origin.contents))
    return [name for name, each in ledger.datasets.items() if each.holds(origin.path, digests)]


def check_delta(guarantee: Guarantee | None, size: int | None, what: str = "this release") -> None:
    """Refuse a δ over 1/size or a fixed cap, since that would allow publishing a whole record."""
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
    """Refuse a release that would pass a budget or the limit on δ. Nothing is charged."""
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
    """Return one total guarantee for each adjacency, taking a person as one unit in each."""
    guarantees = [charge.guarantee for charge in charges if charge.guarantee]
    adjacencies = dict.fromkeys(guarantee.adjacency for guarantee in guarantees)
    return [_total([g for g in guarantees if g.adjacency == each]) for each in adjacencies]


def _total(guarantees: list[Guarantee]) -> Guarantee:
    """Compose guarantees of one adjacency, whatever their units."""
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
    """Enter a file in its data sets, and return their names. The first is the one to charge."""
    known = datasets_of(ledger, origin)
    named = [name for name in known if ledger.datasets[name].named]
    with_path = [name for name in known if ledger.datasets[name].paths]
    name = origin.dataset or (named or with_path or [str(origin.path)])[-1]
    payer = ledger.datasets.setdefault(name, DataSet(named=False))
    payer.named |= origin.dataset not in (None, *payer.paths)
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
    """Add a charge to an open ledger, or refuse it if its δ or a budget does not allow it."""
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
    """Refuse a charge that would take a data set past its budget."""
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
