"""Text from files and backends, made safe for a terminal, a log and XML."""

import re

# Controls but for the newline, characters that reorder or break a line, and those that XML bans.
_UNSAFE = re.compile(
    r"[\x00-\x09\x0b-\x1f\x7f-\x9f"
    r"\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069"
    r"\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """The text, with each unsafe character spelt as Python would, such as \\x1b."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(name: object) -> str:
    """A name or path with newlines escaped too, so that it cannot forge another line."""
    return printable(str(name)).replace("\n", "\\n")
