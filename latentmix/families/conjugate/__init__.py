"""Families whose parameters are a conjugate posterior, for variational Bayes."""
