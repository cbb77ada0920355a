"""The one input path: checks, weights, blocks and summaries of the columns."""
