"""From a graph at one set of shapes to a list of dispatches, and the memory that they use."""
