"""Families on the sphere."""
