"""Kalman inference, on which every model with a continuous state is built."""
