"""Turn the arguments that users pass into checked arrays, or say why not."""
