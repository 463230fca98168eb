"""Writes a file atomically, so that a killed process or a full disk never leaves half of one."""

import os
import uuid
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    if path.exists() and not path.is_file():  # A pipe, or /dev/null, must stay what it is.
        path.write_bytes(data)
        return
    target = path.resolve()  # A symbolic link must also stay one.
    temporary = target.with_name(f".{uuid.uuid4().hex}.draft")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        temporary.write_bytes(data)
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary.unlink(missing_ok=True)
