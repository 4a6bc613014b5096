"""Settings as plain data, their checks, and digests of the code and files that they name."""
