"""Strategies, the judge and campaigns."""
