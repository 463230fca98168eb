"""All that a lowering may use to turn a node into dispatches."""
