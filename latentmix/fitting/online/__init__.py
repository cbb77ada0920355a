"""Update a fit with new rows."""
