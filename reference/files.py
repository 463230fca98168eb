"""Writing a file so that no reader, no kill and no full disk ever finds or leaves half of it."""

import os
import uuid
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    if path.exists() and not path.is_file():  # A pipe, or /dev/null, must stay what it is.
        path.write_bytes(data)
        return
    target = path.resolve()  # And so must a link.
    draft = target.with_name(f".{uuid.uuid4().hex}.draft")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        draft.write_bytes(data)
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)
