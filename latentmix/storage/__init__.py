"""Fits and states in files."""
