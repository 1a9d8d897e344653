"""A first run on slides that are drawn on the spot."""
