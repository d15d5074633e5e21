"""Files of JSON that cannot be read, or changed unnoticed, without their key."""

import json
import secrets
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from dpjax.errors import InputError
from dpjax.io.atomic import sync_folder, write_atomic

SUFFIX = ".sealed"
_HEADER = b"dpjax sealed 1\n"  # with the format's version
_NONCE = 12  # bytes


def write_sealed(path: Path, key: bytes, content: dict[str, Any]) -> None:
    """Create or replace `path`, encrypted under a key of 32 bytes."""
    nonce = secrets.token_bytes(_NONCE)
    encrypted = AESGCM(key).encrypt(nonce, json.dumps(content).encode(), _HEADER)
    write_atomic(path, _HEADER + nonce + encrypted)
    sync_folder(path.parent)


def read_sealed(path: Path, key: bytes) -> dict[str, Any]:
    """Return what `write_sealed` wrote."""
    stored = path.read_bytes().removeprefix(_HEADER)
    try:
        return dict(json.loads(AESGCM(key).decrypt(stored[:_NONCE], stored[_NONCE:], _HEADER)))
    except (InvalidTag, ValueError):
        raise InputError(f"{path} is damaged, or has a newer format") from None
