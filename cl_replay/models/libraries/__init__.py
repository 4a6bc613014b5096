"""The libraries of pretrained networks. Each has a module with two functions.

- `load(name, size, shape)` gives a `Loaded`.
- `rebuild(name, settings)` gives the same network with random weights, and downloads nothing.
"""
