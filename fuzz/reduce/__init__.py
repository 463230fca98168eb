"""Makes a failing case smaller and plainer, and names its cause."""
