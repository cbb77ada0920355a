"""A fit under way: its state, how that is shown, and what a file leaves out of it."""
