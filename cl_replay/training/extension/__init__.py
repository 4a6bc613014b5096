"""Going on from a finished run with new data."""
