"""The strategies inside other frameworks."""

import warnings

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "no QP solver found")  # Avalanche's, for methods that we never call.
    from cl_replay.integrations.avalanche_plugin import StrategyPlugin

__all__ = ["StrategyPlugin"]
