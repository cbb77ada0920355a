"""The switching state-space model."""
