"""The driver: restarts, the loop, and the result."""
