"""The libraries of pretrained networks. Each has a module with three functions.

- `load(name, size, shape)` gives a `Loaded`.
- `rebuild(name, size, settings)` gives the same network with random weights, and downloads nothing.
- `version_1(name)` gives a blueprint of that version, for a checkpoint that stored none.
"""
