"""Compiled programs: uploading, recording, running, observing and timing them."""
