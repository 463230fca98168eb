"""GLSL sources, as a package so that they install with the code."""

from pathlib import Path

BUILT_IN = Path(__file__).parent
# Each of these turns a tiled shader into another kernel.
VARIANT_MACROS = ("STAGED", "COOPERATIVE", "WIDE")


def shader_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.comp"), *folder.glob("*.glsl")])
