"""Mean-field variational Bayes, as a model."""
