"""Standard output and error, through which no control character passes from a file or a backend."""

import io
import sys
from typing import TextIO

from texeltwin.fuzz.printable import printable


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
    """For Rich, whose colours and cursor moves are control characters. Escape what it is given."""
    return stream.stream if isinstance(stream, _Escaping) else stream


def escape_output() -> None:
    """From now on, so that it also covers warnings, usage errors and tracebacks."""
    # A bare CI container may have an ASCII locale, and file names and reasons may be anything.
    unescaped(sys.stdout).reconfigure(errors="backslashreplace")  # type: ignore[attr-defined]
    sys.stdout, sys.stderr = _Escaping(unescaped(sys.stdout)), _Escaping(unescaped(sys.stderr))
