"""Families that are made of other families."""
