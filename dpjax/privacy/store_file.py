"""The tables of a store's SQLite file, their checksums, and the migration from version 1.

SQLite does not notice damage inside a value, and damage could lower what an id has spent. So the
head holds a checksum of the records and one of the accounts, and has one of its own.

SQLite also leaves stray copies of the rows that it moves between pages, even with `secure_delete`.
It moves none in a table whose rows are only appended, or overwritten at the same size. So a record
lies in such a row, a slot, and is erased by filling that with zeros.
"""

import dataclasses
import hashlib
import json
import secrets
import sqlite3
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dpjax.errors import InputError

ACCOUNT = np.dtype([("spent", "<i8"), ("wished", "<f8")])
ANYWHERE = "anywhere"  # a file of version 1 may be taken up at any address

_FORMAT = 2
_APPLICATION = 0x64706A78
_PAGE = 4096  # accounts in one row of the file
_SCHEMA = (
    "CREATE TABLE head (content BLOB, checksum BLOB)",
    # An id keeps its place among the accounts for ever. It has a slot until it is deleted.
    "CREATE TABLE places (place INTEGER PRIMARY KEY, digest BLOB UNIQUE, slot INTEGER)",
    "CREATE TABLE slots (slot INTEGER PRIMARY KEY, content BLOB)",
    "CREATE TABLE free_slots (size INTEGER, slot INTEGER, PRIMARY KEY (size, slot)) WITHOUT ROWID",
    "CREATE TABLE accounts (page INTEGER PRIMARY KEY, content BLOB)",
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {_FORMAT}",
)
_ENTRIES = "SELECT place, digest, slot, content FROM places LEFT JOIN slots USING (slot)"


class DamagedError(Exception):
    """The file is not as it was written."""


@dataclasses.dataclass
class Head:
    """All that a file holds beside its records and their accounts.

    Attributes:
        terms: The store's family and settings.
        salt: The key of the ids' digests, in hexadecimal.
        bound_for: The address at which the file waits to be taken up, or None.
        columns: The names of the columns of each part of a record.
        asked: How many queries have been answered.
        published: The texts that have passed a vote, and so are public.
        records_checksum: The exclusive or of every entry's hash, so that an edit reads no others.
        accounts_checksum: The hash of the pages of accounts.
        stamp: A name for this state of the store.
        previous_stamp: The stamp that the witness held when this state was written.
        moves: How often the store has been handed over.
    """

    terms: dict[str, Any]
    salt: str
    bound_for: str | None
    columns: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    asked: float = 0.0
    records_checksum: int = 0
    accounts_checksum: str = hashlib.sha256().hexdigest()
    stamp: str = dataclasses.field(default_factory=lambda: secrets.token_hex(16))
    previous_stamp: str | None = None
    moves: int = 0
    published: list[str] = dataclasses.field(default_factory=list)

    @property
    def identity(self) -> str:
        """A name that all copies of a store share, those of version 1 too."""
        return hashlib.sha256(self.salt.encode()).hexdigest()[:32]

    def digest(self, name: str) -> bytes:
        """Return the keyed digest under which an id keeps its account."""
        key = bytes.fromhex(self.salt)
        return hashlib.blake2b(name.encode(), key=key, digest_size=20).digest()


class LiveRecords(NamedTuple):
    """The records that are not deleted, and how many accounts there are in all."""

    ids: list[str]
    places: np.ndarray
    rows: np.ndarray
    accounts: int


class _Entry(NamedTuple):
    place: int
    digest: bytes
    slot: int | None = None
    content: bytes | None = None  # the id, a zero byte, and the row

    def checksum(self) -> int:
        if not isinstance(self.content, bytes | None):
            raise DamagedError
        hashed = hashlib.sha256(repr(self[:3]).encode() + (self.content or b""))
        return int.from_bytes(hashed.digest()[:16])


def create(db: sqlite3.Connection, head: Head) -> None:
    """Make the tables of a store with no records."""
    for statement in _SCHEMA:
        db.execute(statement)
    write_head(db, head)


def is_old(db: sqlite3.Connection) -> bool:
    """Say whether the file is of version 1."""
    return _pragma(db, "user_version") == 1


def read_head(db: sqlite3.Connection, file: Path | None) -> Head:
    """Return the checked head, after migrating a file of version 1."""
    if _pragma(db, "application_id") != _APPLICATION:
        raise DamagedError
    if _pragma(db, "user_version") > _FORMAT:
        raise InputError(f"{file} has a newer format; upgrade dpjax")
    # SQLite reads the missing end of a last page as zeros.
    if file and file.stat().st_size < _pragma(db, "page_count") * _pragma(db, "page_size"):
        raise DamagedError
    if is_old(db):
        _migrate(db)
    content, checksum = db.execute("SELECT content, checksum FROM head").fetchone() or (None, None)
    if not isinstance(content, bytes) or hashlib.sha256(content).digest() != checksum:
        raise DamagedError
    return Head(**json.loads(content))


def write_head(db: sqlite3.Connection, head: Head) -> None:
    """Write the head, with its checksum."""
    content = json.dumps(vars(head)).encode()
    checksum = hashlib.sha256(content).digest()
    db.execute("REPLACE INTO head (rowid, content, checksum) VALUES (1, ?, ?)", [content, checksum])


def write_record(db: sqlite3.Connection, head: Head, name: str, row: bytes | None) -> bool:
    """Set an id's row, or delete it with None. Return whether another row of it was erased."""
    digest = head.digest(name)
    content = None if row is None else name.encode() + b"\0" + row
    found = db.execute(f"{_ENTRIES} WHERE digest = ?", [digest]).fetchone()
    if found is None:
        _add_entry(db, head, None, digest, content)
        return False
    old = _Entry(*found)
    if old.content == content:
        return False
    head.records_checksum ^= old.checksum()
    if old.content is not None:
        size = len(old.content)
        db.execute("UPDATE slots SET content = ? WHERE slot = ?", [bytes(size), old.slot])
        db.execute("INSERT INTO free_slots VALUES (?, ?)", [size, old.slot])
    new = _Entry(old.place, digest, _fill_slot(db, content), content)
    db.execute("UPDATE places SET slot = ? WHERE place = ?", [new.slot, new.place])
    head.records_checksum ^= new.checksum()
    return old.content is not None


def read_records(db: sqlite3.Connection, head: Head, dtype: type[np.number]) -> LiveRecords:
    """Return the records that are not deleted, after checking every entry.

    Rows that are shorter than the longest end in zeros.
    """
    entries = [_Entry(*found) for found in db.execute(f"{_ENTRIES} ORDER BY place")]
    checksum = 0
    for entry in entries:
        checksum ^= entry.checksum()
    # With a damaged index, an id that came back would have been given a second account.
    repeated = len({entry.digest for entry in entries}) < len(entries)
    if repeated or checksum != head.records_checksum:
        raise DamagedError
    live = [(entry.place, entry.content) for entry in entries if entry.content is not None]
    width = max((len(content) - content.index(0) - 1 for _, content in live), default=0) // 4
    ids, places, rows = [], np.empty(len(live), np.intp), np.zeros((len(live), width), dtype)
    for i, (place, content) in enumerate(live):
        name, _, row = content.partition(b"\0")
        ids.append(name.decode())
        places[i], rows[i, : len(row) // 4] = place, np.frombuffer(row, "<i4")
    return LiveRecords(ids, places, rows, entries[-1].place + 1 if entries else 0)


def read_accounts(db: sqlite3.Connection, head: Head, size: int) -> np.ndarray:
    """Return the checked accounts, by place. Those of new ids are zero."""
    pages = [page for (page,) in db.execute("SELECT content FROM accounts ORDER BY page")]
    if not all(isinstance(page, bytes) for page in pages):
        raise DamagedError
    content = b"".join(pages)
    if hashlib.sha256(content).hexdigest() != head.accounts_checksum:
        raise DamagedError
    return np.frombuffer(bytearray(content.ljust(size * ACCOUNT.itemsize, b"\0")), ACCOUNT)


def write_accounts(db: sqlite3.Connection, head: Head, accounts: np.ndarray) -> None:
    """Write the pages of accounts that have changed."""
    for page, first in enumerate(range(0, len(accounts), _PAGE)):
        db.execute(
            "INSERT INTO accounts VALUES (?, ?) ON CONFLICT (page) "
            "DO UPDATE SET content = excluded.content WHERE content != excluded.content",
            [page, accounts[first : first + _PAGE].tobytes()],
        )
    head.accounts_checksum = hashlib.sha256(accounts.tobytes()).hexdigest()


def _add_entry(
    db: sqlite3.Connection, head: Head, place: int | None, digest: bytes, content: bytes | None
) -> None:
    """Add an id at `place`, or with None at the next one."""
    slot = _fill_slot(db, content)
    place = db.execute("INSERT INTO places VALUES (?, ?, ?)", [place, digest, slot]).lastrowid
    assert place is not None
    head.records_checksum ^= _Entry(place, digest, slot, content).checksum()


def _fill_slot(db: sqlite3.Connection, content: bytes | None) -> int | None:
    """Put `content` in a free slot of its size, or else in a new one, and return that."""
    if content is None:
        return None
    free = db.execute("SELECT slot FROM free_slots WHERE size = ?", [len(content)]).fetchone()
    if free is None:
        return db.execute("INSERT INTO slots (content) VALUES (?)", [content]).lastrowid
    db.execute("DELETE FROM free_slots WHERE size = ? AND slot = ?", [len(content), free[0]])
    db.execute("UPDATE slots SET content = ? WHERE slot = ?", [content, free[0]])
    return int(free[0])


def _migrate(db: sqlite3.Connection) -> None:
    """Rewrite a file of version 1. Dropping its tables erases the stray copies in them."""
    if db.execute("PRAGMA integrity_check").fetchone()[0] != "ok":
        raise DamagedError
    records = db.execute("SELECT place, digest, id, row FROM records ORDER BY place").fetchall()
    try:
        terms, salt, asked = db.execute("SELECT terms, salt, asked FROM store").fetchone()
        head = Head(json.loads(terms), salt.hex(), ANYWHERE, asked=asked)
        for part, names in db.execute("SELECT part, names FROM columns"):
            head.columns[part] = json.loads(names)
        accounts = np.zeros(records[-1][0] + 1 if records else 0, ACCOUNT)
        for page, content in db.execute("SELECT page, content FROM accounts"):
            saved = np.frombuffer(content, ACCOUNT)
            accounts[page * _PAGE :][: len(saved)] = saved
    except (ValueError, TypeError, AttributeError):
        raise DamagedError from None
    for table in ("store", "columns", "records", "accounts"):
        db.execute(f"DROP TABLE {table}")
    create(db, head)
    for place, digest, name, row in records:
        _add_entry(db, head, place, digest, None if name is None else name.encode() + b"\0" + row)
    write_accounts(db, head, accounts)
    # Equal copies get equal stamps, as if they had been copied after the migration.
    state = f"{head.asked} {head.records_checksum} {head.accounts_checksum}"
    head.stamp = hashlib.sha256(state.encode()).hexdigest()[:32]
    write_head(db, head)


def _pragma(db: sqlite3.Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchone()[0])
