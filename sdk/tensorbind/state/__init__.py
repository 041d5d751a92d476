"""State as users store it. Pickles name this package, so it keeps its place."""
