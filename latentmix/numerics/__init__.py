"""Array-level building blocks that know nothing of models."""
