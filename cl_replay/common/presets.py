"""The configs that ship with the package."""

from pathlib import Path

from cl_replay.errors import UsageError

_PACKAGE = Path(__file__).parent.parent
# A wheel holds them inside the package, and a checkout beside it.
FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def preset_names(folder: Path = FOLDER) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.yaml"))


def find_config(name: str, folder: Path = FOLDER) -> Path:
    """Returns the file at this path if there is one, or else the preset of this name."""
    for path in (Path(name).expanduser(), folder / f"{name.lower().removesuffix('.yaml')}.yaml"):
        if path.is_file():
            return path
    raise UsageError(f"{name!r} is neither a file nor a preset ({', '.join(preset_names(folder))})")
