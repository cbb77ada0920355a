"""The `Fit`: how it is made, how it scores new rows, and what it says."""
