"""What is recorded of a trainer and its model, to tell runs apart."""

import re
from dataclasses import fields
from typing import Any

HARMLESS = re.compile(
    r"_|(output|logging)_dir|log|report_to|run_name|project|trackio|disable_tqdm|hub_|push_to_hub|local_rank|seed$"
    r"|save_(total_limit|only_model|on_each_node)|dataloader_(pin_memory|prefetch)|per_device_eval|skip_memory"
)
"""Matches the arguments that cannot change a result, and the seed, which is recorded elsewhere."""


def changed_arguments(args: Any) -> dict[str, Any]:
    """The arguments that are not at their defaults, so that one which a later version adds changes nothing."""
    defaults = {each.name: getattr(each.default, "value", each.default) for each in fields(args)}
    changed = {
        name: x for name, x in args.to_dict().items() if x != defaults.get(name) and not HARMLESS.match(name)
    }
    if not args.load_best_model_at_end:
        changed = {name: x for name, x in changed.items() if not name.startswith("save_")}
    return changed | {"total_batch_size": args.train_batch_size * args.world_size}


def adapters(model: Any) -> dict[str, Any]:
    """The settings of each PEFT adapter, without versions, paths and options that are off."""
    found = {}
    for name, config in getattr(model, "peft_config", {}).items():
        own = {
            key: x for key, x in config.to_dict().items() if x and not key.endswith(("version", "path", "_mode"))
        }
        found[f"adapter {name}"] = {
            key: sorted(x) if isinstance(x, set) else getattr(x, "value", x) for key, x in own.items()
        }
    return found
