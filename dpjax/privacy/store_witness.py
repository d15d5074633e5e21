"""Which one file of a store may answer. A file cannot know that, so the state folder does.

Every change gives the file a new stamp, which is then written to the store's witness, and only
then is an answer given out. So a file that has the witness's stamp, or was written straight from
one that had it, holds the charges for every answer so far. No other file does.
"""

import dataclasses
import hashlib
import json
import secrets
from pathlib import Path

import filelock

from dpjax.errors import InputError
from dpjax.io.atomic import sync_folder, write_atomic
from dpjax.privacy.ledger import state_folder
from dpjax.privacy.store_file import ANYWHERE, Head

PATIENCE = 600  # seconds to wait for another process
_FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Witness:
    """What the state folder knows of a store.

    Attributes:
        stamp: That of its newest state.
        moves: How often it had been handed over when it was taken up here.
        path: Where its file was last.
        inode: That file's device and inode, by which it is known after a rename.
        left_for: The address that it has been handed over to, or None.
    """

    stamp: str
    moves: int
    path: str
    inode: list[int]
    left_for: str | None = None

    def is_current(self, head: Head) -> bool:
        """Say whether a file holds every charge. A kill can leave it one change ahead."""
        return self.stamp in (head.stamp, head.previous_stamp)


def store_address() -> str:
    """Return the address to which another machine can hand over a store.

    It names this user's state folder, and is no secret.

    Returns:
        The text to pass to `Store.hand_over` on the other machine.
    """
    path = _folder() / "address"
    with lock("address"):
        if not path.exists():
            name = secrets.token_hex(8)
            write_atomic(path, f"{name}-{_check_digits(name)}".encode())
            sync_folder(path.parent)
        return check_address(path.read_text("ascii", "replace"))


def check_address(address: str) -> str:
    """Refuse a mistyped address, since a store sent there could never be taken up."""
    name, _, digits = str(address).strip().partition("-")
    if digits != _check_digits(name):
        raise InputError(
            f"{address!r} is not an address; copy what privacy.store_address() gives on the "
            "machine that the store is going to"
        )
    return address.strip()


def lock(name: str) -> filelock.AcquireReturnProxy:
    """Wait for a lock. SQLite's own would not keep two copies of a file apart."""
    return filelock.FileLock(_folder() / f"{name}.lock").acquire(PATIENCE, poll_interval=0.005)


def read(identity: str) -> Witness | None:
    """Return a store's witness, if there is one here."""
    path = _folder() / f"{identity}.json"
    if not path.exists():
        return None
    try:
        saved = json.loads(path.read_bytes())
        if saved.pop("format") <= _FORMAT:
            return Witness(**saved)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path}, the witness of this store, is damaged") from None
    raise InputError(f"{path} has a newer format; upgrade dpjax")


def write(head: Head, file: Path, moves: int, left_for: str | None = None) -> None:
    """Record that `file` is the store, and that `head` is its newest state."""
    witness = Witness(head.stamp, moves, str(file), _inode(file), left_for)
    content = json.dumps({"format": _FORMAT} | vars(witness))
    write_atomic(_folder() / f"{head.identity}.json", content.encode())
    sync_folder(_folder())


def was_store(file: Path) -> bool:
    """Say whether some store was last seen at this path."""
    quoted = json.dumps(str(file)).encode()
    return any(quoted in path.read_bytes() for path in _folder().glob("*.json"))


def has_arrived(witness: Witness | None, head: Head) -> bool:
    """Say whether the file waits to be taken up here, and no copy of it has been."""
    if head.bound_for is None or (witness is not None and witness.moves >= head.moves):
        return False
    return head.bound_for == ANYWHERE or head.bound_for == store_address()


def may_take_up(witness: Witness | None, head: Head) -> bool:
    """Say whether the file can become the one that answers, with no refund."""
    if has_arrived(witness, head):
        return True
    return witness is not None and witness.left_for is None and witness.is_current(head)


def may_hand_over(witness: Witness, head: Head, address: str) -> bool:
    """Say whether the file may leave for `address`. Doing so twice is harmless: one is taken up."""
    has_moved_on = head.moves > witness.moves + 1
    return witness.left_for in (None, address) and witness.is_current(head) and not has_moved_on


def refusal(witness: Witness | None, head: Head, file: Path) -> str | None:
    """Say why the file may not answer, or return None if it may."""
    if has_arrived(witness, head):
        if head.bound_for == ANYWHERE:
            return (
                "was made by dpjax 0.1.0, which kept no track of copies. If this is the newest "
                "file of the store, and no copy of it will be used again, call take_up() once"
            )
        return "has not been taken up here yet; call take_up() once"
    if witness is None:
        return (
            f"is not known to the state folder {state_folder()}, so it may be a copy of a store "
            "that answers elsewhere. Set XDG_STATE_HOME as it was when the store was made, or call "
            "hand_over(address) where the store answers, and bring that file"
        )
    if witness.left_for is not None:
        return (
            f"was handed over to {witness.left_for}, and answers only there. If that was "
            "interrupted, call hand_over with that address again"
        )
    if not witness.is_current(head):
        return (
            "is an old copy or a restored backup, whose answers would spend the same budgets "
            f"twice. Use the newest file, which was last at {witness.path}, or make a new store"
        )
    if witness.path != str(file) and witness.inode != _inode(file):
        return f"is a copy of {witness.path}. To have it answer in that one's place, call take_up()"
    return None


def _folder() -> Path:
    folder = state_folder() / "stores"
    if not folder.exists():
        folder.mkdir(0o700, exist_ok=True)
        sync_folder(folder.parent)
    return folder


def _inode(file: Path) -> list[int]:
    stat = file.stat()
    return [stat.st_dev, stat.st_ino]


def _check_digits(name: str) -> str:
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
