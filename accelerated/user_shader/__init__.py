"""Compiles, reflects and runs a shader that is not one of ours."""
