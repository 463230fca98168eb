"""What a worker tells the controller. It is plain data, which can cross to another host."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NotRequired, TypedDict


class Found(TypedDict):
    # From `Finding.plain`.
    finding: Mapping[str, Any]
    # The case's file, and its `size`.
    case: bytes
    size: Sequence[int]
    intermittent: bool
    # Which of its cause's different cases it is.
    slot: NotRequired[int]
    # When it was found, if that was not just now.
    seconds: NotRequired[float]


class Message(TypedDict, total=False):
    device: str
    has_bug_report: bool
    found: Found
    # From `Tally.plain`: the counts since the last message.
    tally: Mapping[str, Any]
    # The number of the first case that no message has counted yet.
    next: int
    # By cause: further failures, those of them that are known, and the reasons listed for those.
    seen: Mapping[str, int]
    known: Mapping[str, int]
    reasons: Mapping[str, str]
    # The gateways whose workers died.
    lost: Sequence[str]
    # The class and the text of an error that stopped the worker.
    error: tuple[str, str]


Send = Callable[[Message], None]
