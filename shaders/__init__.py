"""GLSL sources, as a package so that they install with the code."""
