"""Limits on how much memory a file may ask for, in proportion to its own size."""

import io
import math
import zipfile

from numpy.lib import format as npy

from texeltwin.reference.dtypes import Array
from texeltwin.reference.errors import require

ALWAYS_ALLOWED = 256 << 20
# Deflate shrinks nothing by more than 1032 to 1.
DEFLATE_GROWTH = 1100


def check_growth(asked: int, held: int, growth: int) -> None:
    """Refuse a file of `held` bytes that stands for more than `growth` times as many."""
    allowed = max(growth * held, ALWAYS_ALLOWED)
    require(asked <= allowed, f"it would unpack to {asked} bytes, from only {held}")


def check_zip(archive: zipfile.ZipFile, held: int, growth: int = DEFLATE_GROWTH) -> None:
    # zipfile unpacks bzip2 and LZMA past the size that an entry declares.
    methods = {entry.compress_type for entry in archive.filelist}
    require(methods <= {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}, "it uses a rare compression")
    check_growth(sum(entry.file_size for entry in archive.filelist), held, growth)


def read_npy(data: bytes) -> Array:
    """Read a .npy file. NumPy alone would allocate whatever shape the header claims."""
    file = io.BytesIO(data)
    first_version = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0)(
        file
    )
    fits = math.prod(shape) * max(dtype.itemsize, 1) <= len(data)
    require(fits, f"an array of shape {shape} has only {len(data)} bytes")
    return npy.read_array(io.BytesIO(data), allow_pickle=False)
