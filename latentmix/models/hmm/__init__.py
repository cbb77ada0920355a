"""Hidden Markov models, and inference on their chains."""
