"""The libraries of pretrained networks. Each has a module with two functions.

- `load(name, size, shape)` loads the pretrained network, and returns a `Loaded`.
- `rebuild(name, settings)` returns the same network with random weights, and downloads nothing.
"""
