"""Components whose location follows covariates, or a sequence's own earlier steps."""
