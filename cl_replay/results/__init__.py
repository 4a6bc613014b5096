"""The format of `results.json`, and the table of metrics."""
