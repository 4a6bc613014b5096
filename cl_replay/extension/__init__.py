"""Continues a finished run with new data, or with some of its stored rows removed."""
