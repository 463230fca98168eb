"""Graphs from the archives that `torch.export.save` writes."""
