"""A model with its data, as a method sees it."""
