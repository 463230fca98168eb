"""The regression gate: a project's settings, its saved cases and its known failures."""
