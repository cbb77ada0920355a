"""Families of real values, beside the Gaussian."""
