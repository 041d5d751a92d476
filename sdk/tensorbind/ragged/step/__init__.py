"""The step around a run that pads packed sequences and unpads the results."""
