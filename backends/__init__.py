"""The things under test, behind one protocol."""
