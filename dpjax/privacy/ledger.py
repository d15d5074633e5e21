"""The ledger: the owner's private record of each data set's files, budget and releases."""

import contextlib
import dataclasses
import hashlib
import hmac
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from dpjax.errors import InputError
from dpjax.io.atomic import sync_folder, write_atomic
from dpjax.privacy.guarantee import METRIC, Guarantee

_FORMAT = 3


@dataclasses.dataclass(frozen=True)
class Draw:
    """Which noisy text was made from which text."""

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
        """Remember a file."""
        if path is not None and path not in self.paths:
            self.paths.append(path)
        self.digests += [digest for digest in digests if digest not in self.digests]


@dataclasses.dataclass
class Ledger:
    """All that is on record. `secret` keys the digests."""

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
    """Hash a file's bytes. What is absent, empty or no ordinary file gives nothing."""
    if not (path.is_file() and path.stat().st_size):
        return ()
    with path.open("rb") as opened:
        return (hashlib.file_digest(opened, "sha256").digest(),)


def state_folder() -> Path:
    """Return the ledger's folder. It is not a cache: what is lost here costs privacy."""
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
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
    """Derive two random words that are the same for one text, and that nobody else can work out."""
    with open_ledger() as ledger:
        if not (state_folder() / "ledger.json").exists():  # its secret must last
            write_ledger(ledger)
        content = b"stand-ins\0" + text.encode(errors="replace")
        return np.frombuffer(hmac.digest(ledger.secret.encode(), content, "sha256")[:8], np.uint32)


def _read(path: Path) -> Ledger:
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
