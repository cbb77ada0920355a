"""K-means: the model, its kernels and its seeding."""
