"""Pure functions of parameters and data: the E-step, the M-step and the bound."""
