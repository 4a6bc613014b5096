"""Tables as a source. Only `settings` is imported before one is read, since Polars does not survive a fork."""
