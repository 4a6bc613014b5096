"""Settings that are text on the command line, and may be objects in Python."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from torch.utils.data import Dataset


class _AnyObject:
    """Tells pydantic to let any value pass. Many kinds of object are a source, and the readers check them."""

    def __get_pydantic_core_schema__(self, *_: Any) -> dict[str, str]:
        return {"type": "any"}


if TYPE_CHECKING:
    PathSetting = str | os.PathLike
    SourceSetting = str | os.PathLike | Dataset | Mapping[str, Dataset]
else:
    # Given any type but str, LightningCLI would read the named file as a config.
    PathSetting = SourceSetting = Annotated[str, _AnyObject()]
