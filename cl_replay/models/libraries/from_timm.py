"""timm's networks: from its registry, from the Hugging Face Hub, or from a folder."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from cl_replay.errors import require
from cl_replay.models.libraries.base import Loaded, Unsupported, import_library, one_line

SOURCES = ("hf-hub:", "hf_hub:", "local-dir:")


def load(name: str, size: int | None, shape: Sequence[int]) -> Loaded:
    timm = import_library("timm", "timm")
    architecture, config, arguments = _describe(name)
    channels, *sides = config.get("input_size", (3, 224, 224))
    sides = [round(side * size / min(sides)) for side in sides] if size else sides
    is_resized = size and config.get("fixed_input_size")
    sized = {"img_size": sides[0] if sides[0] == sides[1] else sides} if is_resized else {}
    try:
        network = timm.create_model(name, pretrained=True, num_classes=0, **sized)
    except (RuntimeError, AssertionError) as error:
        if not sized:
            raise
        raise Unsupported(
            f"timm cannot build {name} for {size} pixels ({one_line(error)[:100]}): set model.backbone.size to null"
        ) from error
    data_config = timm.data.resolve_model_data_config(network)
    if size:
        data_config["input_size"] = (channels, *sides)
    transform = timm.data.create_transform(**data_config)
    # The architecture's defaults are those of its default weights, and these two decide its layers.
    overlay = {key: config[key] for key in ("input_size", "fixed_input_size") if key in config}
    arguments = arguments | sized | {"pretrained_cfg_overlay": overlay}
    return Loaded(
        network,
        lambda image: transform(image.convert("L") if data_config["input_size"][0] == 1 else image),
        {"architecture": architecture, "arguments": arguments},
    )


def rebuild(name: str, size: int | None, settings: dict[str, Any]) -> nn.Module:
    timm = import_library("timm", "timm")
    if "architecture" not in settings:  # Version 1.
        sized = {"img_size": size} if size and timm.get_pretrained_cfg(name).fixed_input_size else {}
        settings = {"architecture": name, "arguments": sized}
    return timm.create_model(settings["architecture"], **settings["arguments"] | {"num_classes": 0})


def version_1(name: str) -> dict[str, Any]:
    _, config, _ = _describe(name)
    return {"size": config["input_size"][-1], "mean": config["mean"], "std": config["std"]}


def _describe(name: str) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The name in timm's registry, the configuration of the weights, and the architecture's further arguments."""
    timm = import_library("timm", "timm")
    source, _, place = name.partition(":")
    if source.lower() == "local-dir":
        saved = json.loads(Path(place, "config.json").read_bytes())
        return saved["architecture"], saved.get("pretrained_cfg", saved), saved.get("model_args") or {}
    if name.lower().startswith(SOURCES):
        config, architecture, arguments = timm.models.load_model_config_from_hf(place)
        return architecture, config, arguments
    require(timm.is_model(name), f"timm has no model {name!r}")
    return name, timm.get_pretrained_cfg(name).to_dict(), {}
