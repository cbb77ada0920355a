"""Choosing among fits, and knowing how far to trust one."""
