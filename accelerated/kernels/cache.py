"""Compiled shaders on disk, shared by parallel workers. A damaged entry counts as missing."""

import contextlib
import hashlib
import os
from pathlib import Path

import platformdirs

from texeltwin.reference.files import write_atomically

FOLDER_SETTING = "TEXELTWIN_CACHE"
# Every new shape of a specialized shader is an entry, so each of the 256 folders keeps this many.
_FOLDER_ENTRIES = 64
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _path(key: str) -> Path:
    folder = os.environ.get(FOLDER_SETTING) or platformdirs.user_cache_dir("texeltwin")
    name = hashlib.sha256(key.encode()).hexdigest()
    return Path(folder, name[:2], name[2:])


def load(key: str) -> bytes | None:
    try:
        entry = _path(key).read_bytes()
    except OSError:
        return None
    checksum, data = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return data if hashlib.sha256(data).digest() == checksum else None


def save(key: str, data: bytes) -> None:
    path = _path(key)
    # A full or read-only disk costs only time.
    with contextlib.suppress(OSError):
        write_atomically(path, hashlib.sha256(data).digest() + data)
        for old in sorted(path.parent.iterdir(), key=os.path.getatime)[:-_FOLDER_ENTRIES]:
            old.unlink()
