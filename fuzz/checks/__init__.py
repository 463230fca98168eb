"""Checks of a user's own runtime, model, shader or layout function."""
