"""`tt.check`: finds the first node of a model that goes wrong."""
