"""The fork server of a sweep imports this module, so that no run waits for the libraries.

Nothing here may start CUDA or a pool of threads, since neither survives a fork.
"""

import sklearn.datasets  # noqa: F401
import torch._dynamo  # noqa: F401

import cl_replay.cli.fit  # noqa: F401
from cl_replay.cli.parser import StreamCLI

StreamCLI("fit", "", []).config_text()  # The parser's first use reads type stubs and docstrings, which it keeps.
