"""What the driver asks of a model, and what several models share."""
