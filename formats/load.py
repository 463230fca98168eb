"""Opens any model file, telling its kind by its contents (docs/formats.md)."""

import os
import struct
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from texeltwin.formats.case import is_case, load_case
from texeltwin.formats.executorch.program import BLOB_DELEGATES, read_blob, read_program
from texeltwin.formats.executorch.schemas import PROGRAM, WEIGHTS
from texeltwin.formats.executorch.segments import Weights
from texeltwin.formats.pt2.read import read_archive
from texeltwin.reference.errors import MALFORMED, Error, require
from texeltwin.reference.graph import Graph

File = str | os.PathLike[str]


def load(
    path: File, *, method: str | None = None, weights: File | Sequence[File] | None = None
) -> Graph:
    """The graph of a .pte program, a .pt2 archive, a bare delegate blob or a saved case.

    `method` defaults to the only one, or else to `forward`. `weights` are the program's .ptd files,
    and default to those in its folder. No code in a file is ever run.
    """
    path = Path(path)
    given = [weights] if isinstance(weights, str | os.PathLike) else weights or ()
    try:
        require(path.is_file(), "it is not a file" if path.exists() else "there is no such file")
        return _read(path, method, Weights(path, [Path(x) for x in given]))
    except Error as error:
        message = str(error)  # That of a saved case names the file already.
        named = message.startswith((f"cannot read {path}", str(path)))
        raise type(error)(message if named else f"cannot read {path}: {message}") from None
    except OSError as error:
        raise Error(f"cannot read {path}: {error}") from None
    except (zipfile.BadZipFile, zlib.error, struct.error, *MALFORMED) as error:
        raise Error(f"cannot read {path}: it is truncated or damaged ({error!r})") from None


def _read(path: Path, method: str | None, weights: Weights) -> Graph:
    with path.open("rb") as file:
        head = file.read(8)
    # Read and not mapped, so that the graph outlives any change to the file. Weights are views.
    if PROGRAM.matches(head):
        return read_program(path.read_bytes(), method, weights)
    if head[4:] in BLOB_DELEGATES:
        return read_blob(memoryview(path.read_bytes()), weights)
    if head.startswith(b"PK\3\4"):
        return load_case(path).graph if is_case(path) else read_archive(path, method)
    require(head, "it is empty")
    require(not WEIGHTS.matches(head), "it holds only weights: open the .pte that uses them")
    raise Error(
        f"it begins with {head!r}, so it is not a .pte program, a .pt2 archive, a Vulkan, "
        "XNNPACK or MPS blob, or a saved case"
    )
