"""What a fit would cost on an H100, from the program that XLA compiles for one. No card is needed."""
