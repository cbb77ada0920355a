"""Data frames: their names and categories, on the way in and back out."""
