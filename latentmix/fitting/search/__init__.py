"""Make the starts, run them in stages, and choose the best."""
