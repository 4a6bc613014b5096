"""Recognises the sweep runs of earlier releases, whose folders' names end in keys that were made in other ways.

Such a run is matched by what it records. The caller compares the seed and the settings in its `config.yaml`, apart
from `data.source`, and `is_same_run` compares the rest with its `results.json`.
"""

from collections.abc import Callable
from typing import Any

EARLIER_CONFIGS = "*-seed*-??????????/config.yaml"
"""A pattern for those runs' configs within a sweep's folder. Their keys had 10 digits, and today's have 12."""


def is_same_run(
    results: dict[str, Any], content: dict[str, str], source: Any, content_id: str, fingerprint: Callable[[], str]
) -> bool:
    """Whether the run used no code of the user's, and recorded no other files or data than these.

    Args:
        results: The run's `results.json`, or nothing if that cannot be read.
        content: Today's digests of the code and the files that the settings name.
        source: Today's `data.source`.
        content_id: Today's digest of the data, which is empty for a named source.
        fingerprint: Lays out today's tasks, and returns their checksum. It is slow, so it is the last resort.
    """
    uses_own_code = any(digest.startswith("source-") for digest in content.values())
    if not results or uses_own_code or not results.get("content", {}).items() <= content.items():
        return False
    if not content_id:
        return results["settings"]["data"]["init_args"].get("source") == source
    if results.get("source_fingerprint"):
        return content_id in (results["source_fingerprint"], results["data_fingerprint"])
    return fingerprint() == results["data_fingerprint"]
