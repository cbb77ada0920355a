"""How the objective is climbed."""
