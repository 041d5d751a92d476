"""The kinds of model that are served."""
