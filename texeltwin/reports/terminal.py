"""Standard output and error, through which no control character passes from a file or a backend."""

import io
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

from texeltwin.fuzz.printable import one_line, printable


class _Escaping(io.TextIOBase):
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        self.stream.write(printable(text))
        return len(text)

    def flush(self) -> None:
        self.stream.flush()

    def close(self) -> None:
        """The stream is not this object's to close."""

    def fileno(self) -> int:
        return self.stream.fileno()

    def isatty(self) -> bool:
        return self.stream.isatty()


def unescaped(stream: TextIO) -> TextIO:
    """The raw stream, for Rich's colours and cursor moves. The caller must escape the text."""
    return stream.stream if isinstance(stream, _Escaping) else stream


def escape_output() -> None:
    """Escape all output from now on, which also covers warnings, usage errors and tracebacks."""
    # A bare CI container may have an ASCII locale, and file names and reasons may be anything.
    unescaped(sys.stdout).reconfigure(errors="backslashreplace")  # type: ignore[attr-defined]
    sys.stdout, sys.stderr = _Escaping(unescaped(sys.stdout)), _Escaping(unescaped(sys.stderr))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print plain columns, which no terminal's width cuts short and which `grep` can read."""
    lines = [list(map(one_line, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths)).rstrip())
