"""Going on from a finished run with new data, or with some of its rows removed."""
