"""What can be shown about a model from its graph."""
