"""The GLSL text of a kernel: a generated preamble, then a shader file with its includes."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from texeltwin.accelerated.kernels.dispatch import STORAGE_CODES, Choice, Dispatch, type_of
from texeltwin.accelerated.kernels.instrument import SHADOW_BYTES
from texeltwin.accelerated.kernels.overlay import INCLUDE, shader_texts
from texeltwin.accelerated.kernels.params import std140
from texeltwin.reference.dtypes import DTYPES
from texeltwin.reference.errors import ShaderError
from texeltwin.reference.layout import ceil_div
from texeltwin.reference.protocol import Hazard

# These bindings come first in every kernel, and then its tensors'.
PARAMS_BINDING, STATUS_BINDING, STRAY_BINDING = 0, 1, 2


class Port(NamedTuple):
    """A tensor in a kernel's interface. It has bindings for each storage that it may have."""

    name: str
    dtype: str
    writable: bool
    storages: tuple[str, ...]
    pages: int = 1
    page_bytes: int = 0

    @property
    def bindings(self) -> list[str]:
        """The storage of each of its bindings, in order. A buffer has one for each page."""
        return [x for x in self.storages for _ in range(self.pages if x == "buffer" else 1)]


class Kernel(NamedTuple):
    """Everything that decides a shader's text, and so the key of its pipeline."""

    shader: str
    defines: tuple[tuple[str, int | str], ...]
    ports: tuple[Port, ...]
    # None for a generic kernel. Otherwise each word of the uniform block that is compiled in.
    constants: tuple[int | None, ...] | None
    # The functions that its Choices select from.
    choices: tuple[tuple[str, ...], ...]
    # It can report bad data, such as an index out of range.
    can_fail: bool
    # It reports a read outside a tensor.
    checked: bool
    # It also reports an index past its own arrays and, if generic, a race in shared memory.
    instrumented: bool
    # The optional features that it uses.
    features: tuple[tuple[str, int], ...]
    # It is one of the few hundred that serve nearly all generic dispatches.
    is_common: bool
    # Its parameters are members of the uniform block, loaded where they are used. As globals they
    # would all be live at once, and a mobile GPU has too few registers for that.
    typed_params: bool


class Sources:
    """The shader files, with those in `overlay` taking the place of the built-in ones."""

    def __init__(self, overlay: Path | None = None) -> None:
        self._expand = functools.partial(expand, shader_texts(overlay).get)

    def text(self, kernel: Kernel, dispatch: Dispatch) -> str:
        """The whole source. `dispatch` gives only the names and types of the parameters."""
        macros: dict[str, int | str] = {
            **{name.upper(): code for name, code in STORAGE_CODES.items()},
            **{dtype.upper(): code for code, dtype in enumerate(DTYPES)},
            **dict(kernel.features),
            **dict(kernel.defines),
            "SPECIALIZED": int(kernel.constants is not None),
            "STATUS_BINDING": STATUS_BINDING,
            "STRAY_BINDING": STRAY_BINDING,
            "CHECKED": int(kernel.checked),
            "CAN_FAIL": int(kernel.can_fail),
        }
        main = self._expand(f"{kernel.shader}.comp")
        if kernel.checked:
            # Only generic kernels leave room in shared memory for the race detector.
            has_room = kernel.constants is None and re.search(r"(?m)^shared ", main)
            macros |= {str(x.name): x.value for x in Hazard}
            macros["WATCHES_INDICES"] = int(kernel.instrumented)
            macros["WATCHES_RACES"] = int(kernel.instrumented and bool(has_room))
            macros["SHADOW_RECORDS"] = f"{SHADOW_BYTES // 4}u"
        parts = [
            "#version 450\n#extension GL_GOOGLE_cpp_style_line_directive : require",
            *(f"#define {name} {value}" for name, value in macros.items()),
            self._expand("prelude.glsl"),
            *_declare_params(kernel, dispatch.block),
            self._expand("indexing.glsl"),
        ]
        binding = STRAY_BINDING + 1
        for port in kernel.ports:
            parts += _declare_port(port, binding)
            parts.append(re.sub(r"\bX_", f"{port.name}_", self._expand("tensor.glsl")))
            binding += len(port.bindings)
        parts.append(main)
        if macros["EMULATES_INT64"]:
            parts.append(self._expand("int64.glsl"))
        if kernel.checked:
            parts.append(self._expand("checked.glsl"))
        return "\n".join(parts)


def expand(read: Callable[[str], str | None], name: str, within: tuple[str, ...] = ()) -> str:
    """A file with its includes in place."""
    text = read(name)
    if text is None or name in within:
        raise ShaderError(f"{within[-1]}: {name} does not exist, or includes itself")

    def include(match: re.Match[str]) -> str:
        line = text.count("\n", 0, match.start()) + 2
        return f'{expand(read, match[1], (*within, name))}\n#line {line} "{name}"'

    return f'#line 1 "{name}"\n' + INCLUDE.sub(include, text)


def _declare_port(port: Port, binding: int) -> Iterator[str]:
    macros = {
        "DTYPE": port.dtype.upper(),
        "WRITABLE": int(port.writable),
        "PAGES": port.pages,
        "PAGE_BYTES": port.page_bytes,
        "EACH_PAGE(f, a, b, c, d)": " ".join(f"f({i}, a, b, c, d)" for i in range(port.pages)),
        **{f"{x.upper()}_BINDING": binding + port.bindings.index(x) for x in port.storages},
    }
    return (f"#define {port.name}_{name} {value}" for name, value in macros.items())


def _declare_params(kernel: Kernel, block: Mapping[str, Any]) -> Iterator[str]:
    """Declare each member of the uniform block under its own name."""
    types = {name: type_of(value) for name, value in block.items()}
    spans = dict(zip(block, std140(types.values())))
    constants = kernel.constants or (None,) * max(span.stop for span in spans.values())
    header = f"layout(binding = {PARAMS_BINDING}, std140) uniform Params {{"
    yield '#line 1 "parameters"'
    if kernel.typed_params:
        yield from (header, *(f"  {kind.name} {name};" for name, kind in types.items()), "};")
    else:
        yield f"{header} ivec4 params[{ceil_div(len(constants), 4)}]; }};"
        words = [f"params[{i // 4}][{i % 4}]" if x is None else x for i, x in enumerate(constants)]
        for name, kind in types.items():
            qualifier = "" if None in constants[spans[name]] else "const "
            yield f"{qualifier}{kind.name} {name} = {kind.expression(words[spans[name]])};"
    for name, value in block.items():
        if isinstance(value, Choice):
            chosen = constants[spans[name].start]
            cases = [f"CASE({i}, {x})" for i, x in enumerate(value.options) if chosen in (i, None)]
            yield f"#define {name}_CASES {' '.join(cases)}"
            yield from (f"#define {name}_{x}_NUMBER {i}" for i, x in enumerate(value.options))
