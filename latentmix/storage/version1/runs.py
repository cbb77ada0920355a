"""What changed since version 1 in checkpoints and the methods' states."""

from latentmix.storage.version1.fits import with_counts
from latentmix.storage.version1.nodes import Migration

MIGRATIONS: dict[str, Migration] = {"state": with_counts}
