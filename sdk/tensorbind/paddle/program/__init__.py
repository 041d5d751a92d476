"""Reads and edits Paddle's programs, in either of their formats."""
