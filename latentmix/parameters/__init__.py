"""One description of the published parameters, and all that follows from it."""
