"""Models that are a model.py, as for Triton's Python back end. Each instance is a process of its own."""
