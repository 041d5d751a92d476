"""Rewrites that keep a model's results."""
