"""How latent variables tie rows together."""
