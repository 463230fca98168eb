"""GLSL sources, as a package so that they install with the code."""

from pathlib import Path

BUILT_IN = Path(__file__).parent
# Each of these turns a tiled shader into another kernel.
VARIANT_MACROS = ("STAGED", "COOPERATIVE")
