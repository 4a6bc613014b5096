"""What is recorded of a trainer and its model, to tell runs apart."""

import re
from dataclasses import fields
from typing import Any

HARMLESS = re.compile(
    r"_|(output|logging)_dir|log|report_to|run_name|project|trackio|disable_tqdm|hub_|push_to_hub|local_rank|seed$"
    r"|save_(total_limit|only_model|on_each_node)|dataloader_(pin_memory|prefetch)|per_device_eval|skip_memory"
)
"""The arguments that begin so cannot change a result. The seed is recorded apart."""


def changed_arguments(args: Any) -> dict[str, Any]:
    """Those that are not at their defaults, so that a later version's new arguments make no difference."""
    defaults = {each.name: getattr(each.default, "value", each.default) for each in fields(args)}
    changed = {
        name: x for name, x in args.to_dict().items() if x != defaults.get(name) and not HARMLESS.match(name)
    }
    if not args.load_best_model_at_end:
        changed = {name: x for name, x in changed.items() if not name.startswith("save_")}
    return changed | {"total_batch_size": args.train_batch_size * args.world_size}


def adapters(model: Any) -> dict[str, Any]:
    """PEFT's settings, but for those that are off, and for versions and paths."""
    found = {}
    for name, config in getattr(model, "peft_config", {}).items():
        own = {
            key: x for key, x in config.to_dict().items() if x and not key.endswith(("version", "path", "_mode"))
        }
        found[f"adapter {name}"] = {
            key: sorted(x) if isinstance(x, set) else getattr(x, "value", x) for key, x in own.items()
        }
    return found
