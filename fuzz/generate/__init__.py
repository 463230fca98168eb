"""Draws cases: graphs, their layouts, their data and their sequences of runs."""
