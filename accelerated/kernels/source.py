"""The GLSL text of a kernel: a generated preamble, then a shader file with its includes."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from texeltwin.accelerated.kernels.dispatch import ACCESS_WORDS, STORAGE_CODES, Choice, spans
from texeltwin.accelerated.kernels.instrument import SHADOW_BYTES
from texeltwin.accelerated.kernels.overlay import INCLUDE, shader_texts
from texeltwin.reference.dtypes import DTYPES
from texeltwin.reference.errors import ShaderError
from texeltwin.reference.layout import ceil_div
from texeltwin.reference.protocol import Hazard

# These bindings come first in every kernel, and then its tensors'.
PARAMS_BINDING, STATUS_BINDING, STRAY_BINDING = 0, 1, 2
_VECTOR = "ivec4({}, {}, {}, {})"
_INDEX, _TRIPLE, _PAIR = f"Index({_VECTOR}, {_VECTOR})", "ivec3({}, {}, {})", "ivec2({}, {})"
# By the number of words: the type, and how to construct one.
_TYPES = {
    1: ("int", "{}"),
    2: ("ivec2", _PAIR),
    4: ("ivec4", _VECTOR),
    8: ("Index", _INDEX),
    20: ("Space", f"Space({_INDEX}, {_INDEX}, {_TRIPLE}, {{}})"),
    ACCESS_WORDS: ("Access", f"Access({_INDEX}, {_TRIPLE}, {{}}, {_TRIPLE}, {'{}, ' * 5}{_PAIR})"),
}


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
        """The storage of each, in order. A buffer has one for each page."""
        return [x for x in self.storages for _ in range(self.pages if x == "buffer" else 1)]


class Kernel(NamedTuple):
    """All that decides a shader's text."""

    shader: str
    defines: tuple[tuple[str, int | str], ...]
    ports: tuple[Port, ...]
    # For a specialized kernel, each word's value, or None where it is read at run time.
    constants: tuple[int | None, ...] | None
    # The functions that its Choices select from.
    choices: tuple[tuple[str, ...], ...]
    can_fail: bool
    # It reports a read outside a tensor.
    checked: bool
    # It also reports an index past its own arrays and, if generic, a race in shared memory.
    instrumented: bool
    # The optional features that it uses.
    features: tuple[tuple[str, int], ...]
    # It is one of the few hundred that serve nearly all generic dispatches.
    is_common: bool
    # Its parameters are typed members of the uniform block, and not globals made from its words.
    typed_params: bool


class Sources:
    """The shader files, with those in `overlay` taking the place of the built-in ones."""

    def __init__(self, overlay: Path | None = None) -> None:
        self._texts = shader_texts(overlay)

    def _expand(self, name: str) -> str:
        return expand(self._texts.get, name)

    def text(self, kernel: Kernel, params: Mapping[str, Any]) -> str:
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
            # Only generic kernels leave room in shared memory for the records.
            has_room = kernel.constants is None and re.search(r"(?m)^shared ", main)
            macros |= {str(x.name): x.value for x in Hazard}
            macros["WATCHES_INDICES"] = int(kernel.instrumented)
            macros["WATCHES_RACES"] = int(kernel.instrumented and bool(has_room))
            macros["SHADOW_RECORDS"] = f"{SHADOW_BYTES // 4}u"
        parts = [
            "#version 450\n#extension GL_GOOGLE_cpp_style_line_directive : require",
            *(f"#define {name} {value}" for name, value in macros.items()),
            self._expand("prelude.glsl"),
            *_declare_params(kernel, params),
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


def _declare_params(kernel: Kernel, params: Mapping[str, Any]) -> Iterator[str]:
    """Each tensor's Access, and each parameter, under its own name.

    Members of the uniform block are loaded where they are used. As globals, a generic kernel's
    would all be live at once, and a mobile GPU has too few registers for that.
    """
    names = [*(f"{port.name}_access" for port in kernel.ports), *params]
    places = dict(zip(names, spans(len(kernel.ports), params)))
    floats = {name for name, value in params.items() if isinstance(value, float)}
    block = f"layout(binding = {PARAMS_BINDING}, std140) uniform Params"
    yield '#line 1 "parameters"'
    words = kernel.constants or (None,) * [*places.values()][-1].stop
    if kernel.typed_params:
        kinds = {x: "float" if x in floats else _TYPES[len(span)][0] for x, span in places.items()}
        yield f"{block} {{ {' '.join(f'{kind} {name};' for name, kind in kinds.items())} }};"
    else:
        yield f"{block} {{ ivec4 params[{ceil_div(len(words), 4)}]; }};"
        for name, span in places.items():
            known = [words[i] for i in span]
            parts = [f"params[{i // 4}][{i % 4}]" if x is None else x for i, x in zip(span, known)]
            kind, form = ("float", "intBitsToFloat({})") if name in floats else _TYPES[len(span)]
            yield f"{'' if None in known else 'const '}{kind} {name} = {form.format(*parts)};"
    for name, value in params.items():
        if isinstance(value, Choice):
            chosen = words[places[name].start]
            cases = [f"CASE({i}, {x})" for i, x in enumerate(value.options) if chosen in (i, None)]
            yield f"#define {name}_CASES {' '.join(cases)}"
            yield from (f"#define {name}_{x}_NUMBER {i}" for i, x in enumerate(value.options))
