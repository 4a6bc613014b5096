"""Tables as a source. Polars does not survive a fork, so it is imported only when a table is read."""
