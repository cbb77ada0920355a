"""The distribution of the latent state, as a part that a model holds beside its family."""
