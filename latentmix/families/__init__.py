"""What one component emits."""
