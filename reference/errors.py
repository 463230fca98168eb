"""The errors that a user can cause."""


class Error(Exception):
    """Bad input, bad usage, or a machine that cannot do what was asked."""


class UnsupportedError(Error):
    """The graph is valid, but uses something that this backend or importer lacks."""


class LimitError(UnsupportedError):
    """The graph is past a limit that the backend has stated, or that its device or build sets."""


class OracleError(Error):
    """The reference itself failed, so nothing is known of the backend."""


class DataError(Error):
    """The values in a tensor are invalid for an op, such as an index out of range."""


class ShaderError(Error):
    """A shader does not compile."""


class ValidationError(Error):
    """The Vulkan validation layer objected to a call."""


class DeviceError(Error):
    """There is no usable Vulkan device, or the one in use failed."""


class DeviceLostError(DeviceError):
    """The driver gave up on the device while it was running our commands."""


class LinkError(DeviceError):
    """The connection to a runner failed, which says nothing about what runs there."""


class CrashError(Exception):
    """A process that the backend had started died."""


class HangError(Exception):
    """A process that the backend had started gave no answer in time."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Error(message)


# What a rule, a zip or JSON raises when a damaged file hands it the wrong kind of thing.
MALFORMED = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    EOFError,
    LookupError,
    MemoryError,
    RuntimeError,
    StopIteration,
    TypeError,
    ValueError,
)
