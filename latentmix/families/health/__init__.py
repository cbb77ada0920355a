"""Find components that have collapsed, are spurious, or repeat another."""
