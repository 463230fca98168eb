"""From the description of a dispatch to its GLSL, its SPIR-V and its pipeline."""
