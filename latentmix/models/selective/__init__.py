"""The selective state-space model."""
