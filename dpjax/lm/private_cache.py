"""Files that only their owner can read, and that are whole or else count as absent."""

import contextlib
import hashlib
import logging
import os
import tempfile
import time
from pathlib import Path

from dpjax.io.atomic import DRAFTS

log = logging.getLogger("dpjax")
_ABANDONED = 3600  # seconds, after which a draft's writer must have been killed


class PrivateCache:
    """With no folder, or one that cannot be used, it keeps nothing."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        if folder is None:
            return
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if hasattr(os, "getuid") and folder.stat().st_uid != os.getuid():
                raise PermissionError("it belongs to another user")
            folder.chmod(0o700)  # a copy or a restored backup may have opened it up
        except OSError as error:
            self._give_up(error)
            return
        for draft in folder.glob(DRAFTS):
            with contextlib.suppress(OSError):
                if draft.stat().st_mtime < time.time() - _ABANDONED:
                    draft.unlink()

    def read(self, key: str) -> bytes | None:
        try:
            stored = (self._folder / key).read_bytes() if self._folder else b""
        except OSError:
            return None
        return stored[32:] if stored[:32] == _checksum(key, stored[32:]) else None

    def write(self, key: str, content: bytes) -> None:
        """There is no fsync, as the checksum catches what a power cut leaves."""
        if self._folder is None:
            return
        try:
            handle, draft = tempfile.mkstemp(".draft", ".", self._folder)  # made as 0600
            try:
                with os.fdopen(handle, "wb") as file:
                    file.write(_checksum(key, content) + content)
                Path(draft).replace(self._folder / key)
            finally:
                Path(draft).unlink(missing_ok=True)
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        log.warning("nothing is cached in %s: %s", self._folder, error.strerror or error)
        self._folder = None


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
