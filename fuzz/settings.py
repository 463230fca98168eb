"""Every option of a campaign or a replay, with its default (docs/fuzzing.md, docs/ci.md).

The command line takes its defaults from here, so this imports nothing heavy until it is used.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from texeltwin.backends.registry import Target

# These mean nothing on another host.
_LOCAL = ("cases", "workers", "out")


@dataclass(frozen=True)
class KnownFailure:
    """A failure that a project has decided to live with for now."""

    # A saved case that shows it. Replaying that is how the gate learns that it has been fixed.
    case: str
    reason: str
    # As `Finding.cause`. Without it, the case may fail in any way, but excuses no other case.
    cause: str | None = None
    backend: str | None = None
    # Part of a device's name.
    device: str | None = None
    # The case may also pass.
    intermittent: bool = False
    # As `Finding.error`. A much larger one is not excused.
    error: float | None = None
    # As `Finding.kernel`. It is read from the case, for a cause that does not name it.
    kernel: str | None = None


@dataclass(frozen=True)
class Settings:
    seed: int | None = None
    # A campaign ends after either of these that is given, whichever comes first.
    seconds: float | None = None
    examples: int | None = None
    # Empty means all of them.
    ops: tuple[str, ...] = ()
    # Which tier of cases to draw, and whether their data is "ordinary" or of "all" kinds.
    sizes: str = "all"
    data: str = "all"
    # From here to `arithmetic`, these are the fields of a Target.
    backend: str = "vulkan"
    device: int | str | None = None
    shaders: Path | None = None
    validate: bool = False
    runner: str | None = None
    library: tuple[Path, ...] = ()
    arithmetic: str | None = None
    # For one call into the backend.
    timeout: float = 30
    # For each finding. All shrinking ends this long after the campaign's own time does.
    shrink_seconds: float = 8
    # A worker stops once it has found this many causes.
    max_findings: int | None = None
    # (I, N): only the I-th case of every N, counted from 1.
    shard: tuple[int, int] = (1, 1)
    known_failures: tuple[KnownFailure, ...] = ()
    cases: tuple[Path, ...] = ()
    workers: int | str = 1
    out: Path = Path("findings")

    @property
    def target(self) -> "Target":
        from texeltwin.backends.registry import Target

        return Target(**{x.name: getattr(self, x.name) for x in fields(Target)})

    def known_on(self, device: str) -> list[KnownFailure]:
        """The known failures that apply to this backend on the device of this description."""
        own = (x for x in self.known_failures if x.backend in (None, self.backend))
        return [x for x in own if (x.device or "").casefold() in device.casefold()]

    def overridden(self, **typed: Any) -> "Settings":
        """Apply typed options. Another backend sets aside those that went with the project's."""
        backend = typed.get("backend", self.backend)
        if backend.partition("+")[0] != self.backend.partition("+")[0]:
            ours = ("device", "shaders", "validate") if backend == Settings.backend else ()
            typed = {k: x for k, x in vars(Settings().target).items() if k not in ours} | typed
        return replace(self, **typed)

    def plain(self) -> dict[str, Any]:
        """What another host or a shard's record needs, as plain data."""
        shared = {name: x for name, x in asdict(self).items() if name not in _LOCAL}
        return shared | {
            "shaders": self.shaders and str(self.shaders),
            "library": list(map(str, self.library)),
        }

    @staticmethod
    def from_plain(plain: Mapping[str, Any]) -> "Settings":
        # An older record nests the target's fields, and has its known failures under "known".
        given = {"known_failures": plain.get("known"), **plain, **plain.get("target", {})}
        given["shaders"] = given["shaders"] and Path(given["shaders"])
        given["library"] = tuple(map(Path, given.get("library", ())))
        given["ops"], given["shard"] = tuple(given["ops"]), tuple(given["shard"])
        given["known_failures"] = tuple(KnownFailure(**x) for x in given["known_failures"])
        return Settings(**{x.name: given[x.name] for x in fields(Settings) if x.name in given})
