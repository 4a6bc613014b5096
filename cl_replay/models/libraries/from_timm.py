"""timm's networks: from its registry, from the Hugging Face Hub, or from a folder."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from torch import nn

from cl_replay.models.libraries.base import WRONG_SIZE, Blueprint, Loaded, failing_as, import_library


def load(name: str, size: int | None, shape: Sequence[int]) -> Loaded:
    timm = import_library("timm", "timm")
    create = partial(timm.create_model, name, pretrained=True, num_classes=0)
    network, (architecture, arguments) = create(), _architecture(name)
    # The architecture's defaults are those of its default weights, and these two decide its layers.
    overlay = {key: network.pretrained_cfg[key] for key in ("input_size", "fixed_input_size")}
    data_config = timm.data.resolve_model_data_config(network)
    channels, *sides = data_config["input_size"]
    if size:
        height, width = (round(side * size / min(sides)) for side in sides)
        data_config["input_size"] = (channels, height, width)
        if overlay["fixed_input_size"]:
            arguments["img_size"] = height if height == width else (height, width)
            with failing_as(WRONG_SIZE):
                network = create(img_size=arguments["img_size"])
    transform = timm.data.create_transform(**data_config)
    settings = {"architecture": architecture, "arguments": arguments | {"pretrained_cfg_overlay": overlay}}
    return network, lambda image: transform(image.convert("L") if channels == 1 else image), settings


def rebuild(name: str, settings: Blueprint) -> nn.Module:
    arguments = settings["arguments"] | {"num_classes": 0}
    return import_library("timm", "timm").create_model(settings["architecture"], **arguments)


def _architecture(name: str) -> tuple[str, Blueprint]:
    """Returns a network's name in timm's registry, and the arguments that its config file adds."""
    source, _, place = name.partition(":")
    if source.lower() == "local-dir":
        saved = json.loads(Path(place, "config.json").read_bytes())
        return saved["architecture"], saved.get("model_args") or {}
    return import_library("timm", "timm").models.load_model_config_from_hf(place)[1:] if place else (name, {})
