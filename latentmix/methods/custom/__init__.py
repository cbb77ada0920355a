"""Methods that users write."""
