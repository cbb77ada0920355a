"""The tables that go into a paper: errors, intervals, indices of fit, and what suits each model."""
