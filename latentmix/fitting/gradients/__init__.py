"""Derivatives of a fit."""
