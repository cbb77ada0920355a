"""Families that users write."""
