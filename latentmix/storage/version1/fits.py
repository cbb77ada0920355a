"""What changed since version 1 in fits, their diagnostics and their column summaries."""

from latentmix.storage.version1.nodes import Migration

MIGRATIONS: dict[str, Migration] = {}
