"""A store's records and accounts, changed in transactions that keep its witness in step."""

import contextlib
import copy
import dataclasses
import logging
import os
import secrets
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dpjax.errors import InputError, as_path
from dpjax.io.atomic import sync_folder
from dpjax.io.cache import clear_embeddings
from dpjax.privacy import store_file, store_witness
from dpjax.privacy.store_file import DamagedError, Head, LiveRecords

log = logging.getLogger("dpjax")

_PRAGMAS = ("synchronous = EXTRA", "fullfsync = ON", "secure_delete = ON", "journal_mode = DELETE")


@dataclasses.dataclass
class Books:
    """The records that are not deleted, their accounts, and the queries and answers so far."""

    ids: list[str]
    rows: np.ndarray
    accounts: np.ndarray
    asked: float
    published: list[str]


@dataclasses.dataclass
class _Change:
    """An open transaction. `refusal` says why the file may not answer, if it may not."""

    db: sqlite3.Connection
    head: Head
    refusal: str | None = None


class Records:
    """A store's file. Threads and processes take turns, and each method is all or nothing.

    Attributes:
        file: Its full path, or None if it is kept in memory.
        terms: The store's family and settings.
        identity: A name that all its copies share.
        is_new: Whether it was made here, and has yet to be taken up.
    """

    def __init__(self, path: str | os.PathLike[str] | None, terms: dict[str, Any] | None) -> None:
        """Open the file. With `terms`, make it if it is absent. With no path, keep nothing."""
        self.file = None if path is None else as_path("path", path).resolve()
        self.name = "the store" if path is None else os.fspath(path)
        self._lock, self._process, self._closed = threading.Lock(), os.getpid(), False
        self._live: tuple[int, LiveRecords] | None = None
        self._memory: sqlite3.Connection | None = None
        if self.file is None:
            assert terms is not None
            self._memory = sqlite3.connect(
                ":memory:", isolation_level=None, check_same_thread=False
            )
            store_file.create(self._memory, Head(terms, secrets.token_hex(32), None))
        elif terms is not None:
            self._create_if_absent(self.file, terms)
        with self._transaction() as db:
            head = store_file.read_head(db, self.file)
        self.terms, self.identity = head.terms, head.identity
        self.is_new = head.moves == 0 and head.bound_for not in (None, store_file.ANYWHERE)

    def columns(self, part: str, names: Sequence[str] | None = None) -> list[str] | None:
        """Return the names of a part's columns, which are the first `names` that were given."""
        if not names:
            with self._threads_turn(), self._transaction() as db:
                return self._head(db).columns.get(part)
        with self._change() as change:
            return change.head.columns.setdefault(part, list(names))

    def put(self, ids: Sequence[str], rows: Iterable[np.ndarray]) -> None:
        """Add or replace records. An id that was ever here gets its old account."""
        with self._change() as change:
            erased = [
                store_file.write_record(change.db, change.head, name, row.astype("<i4").tobytes())
                for name, row in zip(ids, rows, strict=True)
            ]
            if any(erased):
                clear_embeddings()
        self._warn_if_copy(change)

    def remove(self, ids: Sequence[str]) -> None:
        """Erase records, and keep their accounts."""
        with self._change() as change:
            for name in ids:
                if not store_file.write_record(change.db, change.head, name, None):
                    raise InputError(f"{self.name} has no record {name!r}; nothing was deleted")
            if ids:
                clear_embeddings()  # before the commit, so that no kill leaves them behind
        self._warn_if_copy(change)

    @contextlib.contextmanager
    def books(self, dtype: type[np.number], *, charge: bool = True) -> Iterator[Books]:
        """Yield the books. With `charge`, their changes are on disk when the block ends."""
        with self._change() as change:
            db, head = change.db, change.head
            if charge and change.refusal:
                raise InputError(f"{self.name} answers no queries: it {change.refusal}")
            live = self._live_records(db, head, dtype)
            accounts = store_file.read_accounts(db, head, live.accounts)
            books = Books(live.ids, live.rows, accounts[live.places], head.asked, [*head.published])
            yield books
            if charge and books.asked != head.asked:
                accounts[live.places] = books.accounts
                store_file.write_accounts(db, head, accounts)
                head.asked, head.published = books.asked, books.published

    def take_up(self, dtype: type[np.number], charge: Callable[[], None]) -> None:
        """Make this the one file that answers, once `charge` has put it in the ledger."""
        file = self._own_file()
        with self._turn(), self._transaction() as db:
            head, seen = self._checked_head(db, dtype), store_witness.read(self.identity)
            if not store_witness.may_take_up(seen, head):
                reason = store_witness.refusal(seen, head, file)
                raise InputError(f"{self.name} cannot be taken up: it {reason}")
            charge()
            file.chmod(0o600)
            store_witness.write(head, file, max(head.moves, seen.moves if seen else 0))
        with self._change() as change:
            change.head.bound_for = None

    def hand_over(self, dtype: type[np.number], address: str) -> None:
        """Stop answering here, and mark the file as one that `address` may take up."""
        file, address = self._own_file(), store_witness.check_address(address)
        with self._turn(), self._transaction() as db:
            head, seen = self._checked_head(db, dtype), store_witness.read(self.identity)
            if seen is None or not store_witness.may_hand_over(seen, head, address):
                reason = store_witness.refusal(seen, head, file)
                raise InputError(f"{self.name} cannot be handed over: it {reason}")
            # The witness goes first, so that there is no moment at which both places may answer.
            store_witness.write(head, file, seen.moves, left_for=address)
            head.bound_for, head.moves = address, seen.moves + 1
            self._save(db, head)

    def close(self) -> None:
        """Let go of the records, and refuse any later use."""
        with self._lock:
            if self._memory:
                self._memory.close()
            self._closed, self._live = True, None

    def _create_if_absent(self, file: Path, terms: dict[str, Any]) -> None:
        """Make an empty store, unless the file holds one or used to."""
        with store_witness.lock("new"):
            found_there = file.exists()
            if not found_there:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.touch(0o600)
                sync_folder(file.parent)
            with self._transaction() as db:
                if file.stat().st_size:
                    return
                if found_there and store_witness.was_store(file):
                    raise InputError(
                        f"{self.name} held a store and is now empty; to make a new store there, "
                        "delete it first"
                    )
                file.chmod(0o600)
                store_file.create(
                    db, Head(terms, secrets.token_hex(32), store_witness.store_address())
                )

    def _own_file(self) -> Path:
        if self.file is None:
            raise InputError("a store with no path has no file to move")
        return self.file

    def _warn_if_copy(self, change: _Change) -> None:
        if change.refusal:
            log.warning("only %s was changed, and it %s", self.name, change.refusal)

    def _live_records(
        self, db: sqlite3.Connection, head: Head, dtype: type[np.number]
    ) -> LiveRecords:
        if self._live is None or self._live[0] != head.records_checksum:
            self._live = head.records_checksum, store_file.read_records(db, head, dtype)
        return self._live[1]

    def _head(self, db: sqlite3.Connection) -> Head:
        head = store_file.read_head(db, self.file)
        if head.identity != self.identity:
            raise InputError(f"{self.name} has been replaced by another store; open it again")
        return head

    def _save(self, db: sqlite3.Connection, head: Head) -> None:
        if self.file and not os.access(self.file, os.W_OK):
            raise OSError(f"cannot use {self.name}: it is read-only")
        store_file.write_head(db, head)

    def _checked_head(self, db: sqlite3.Connection, dtype: type[np.number]) -> Head:
        """Return the head of a file that has just been read whole."""
        head, self._live = self._head(db), None
        store_file.read_accounts(db, head, self._live_records(db, head, dtype).accounts)
        return head

    @contextlib.contextmanager
    def _change(self) -> Iterator[_Change]:
        """Save what the block does to the head. If the file may answer, tell its witness next."""
        with self._turn():
            with self._transaction() as db:
                head, seen = self._head(db), None
                change, before = _Change(db, head), copy.deepcopy(head)
                if self.file:
                    try:
                        seen = store_witness.read(self.identity)
                        change.refusal = store_witness.refusal(seen, head, self.file)
                    except InputError as error:  # records can still be seen and deleted
                        change.refusal = f"cannot be checked, as {error}"
                yield change
                if head == before:
                    return
                if seen and not change.refusal:
                    head.stamp, head.previous_stamp = secrets.token_hex(16), seen.stamp
                    head.bound_for = None
                self._save(db, head)
            if self.file and seen and not change.refusal:
                store_witness.write(head, self.file, seen.moves)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Keep out every other thread and process, whichever copy of the store it has open."""
        with (
            self._threads_turn(),
            store_witness.lock(self.identity) if self.file else contextlib.nullcontext(),
        ):
            yield

    @contextlib.contextmanager
    def _threads_turn(self) -> Iterator[None]:
        if os.getpid() != self._process:  # the child may have inherited a lock that is held
            raise InputError(f"{self.name} was opened before a fork; open it again in this process")
        with self._lock:
            if self._closed:
                raise InputError(f"{self.name} is closed")
            yield

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection in a transaction, and turn SQLite's errors into ours."""
        try:
            with self._connection() as db, db:  # which commits, or rolls back
                db.execute("BEGIN IMMEDIATE")
                yield db
        except (sqlite3.DatabaseError, DamagedError, UnicodeDecodeError) as error:
            # SQLite reports a damaged schema with the code of a mistake in SQL.
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR)
            if isinstance(error, sqlite3.OperationalError) and code != sqlite3.SQLITE_ERROR:
                raise OSError(f"cannot use {self.name}: {error}") from None
            raise InputError(f"{self.name} is damaged or is not a dpjax store") from None

    @contextlib.contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        """Connect afresh, since a connection that lasted would miss a file put in its place."""
        if self._memory:
            yield self._memory
            return
        file = self._own_file()
        if not file.exists():
            raise InputError(f"{self.name} is no longer there; if it was moved, open its new path")
        uri = f"{file.as_uri()}?mode=rw"
        db = sqlite3.connect(uri, store_witness.PATIENCE, isolation_level=None, uri=True)
        with contextlib.closing(db):
            for pragma in _PRAGMAS:
                db.execute(f"PRAGMA {pragma}")
            if os.access(file, os.W_OK) or not store_file.is_old(db):
                yield db
                return
            # A read-only file of version 1 can be migrated only in memory.
            with contextlib.closing(sqlite3.connect(":memory:", isolation_level=None)) as image:
                db.backup(image)
                yield image
