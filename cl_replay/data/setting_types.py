"""The types of data settings. Some are text on the command line, but may be objects in Python."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from torch.utils.data import Dataset

from cl_replay.settings.type_checks import UNCHECKED, Range

Share = Annotated[float, Range(at_least=0, below=1)]

if TYPE_CHECKING:
    PathSetting = str | os.PathLike
    SourceSetting = str | os.PathLike | Dataset | Mapping[str, Dataset]
    TransformSetting = Any
else:
    # Given any type but str, LightningCLI would read the named file as a config.
    PathSetting = SourceSetting = Annotated[str, UNCHECKED]
    # With no types of items, or the parser would build the transforms by its own rules.
    TransformSetting = Annotated[bool | list | str, UNCHECKED]
