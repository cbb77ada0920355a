"""What changed since version 1 in models and their parameters."""

from latentmix.storage.version1.nodes import Migration

MIGRATIONS: dict[str, Migration] = {}
