"""Copy a sweep without its checkpoints and logs. `cl-replay report` reads the copy."""

import argparse
import json
import shutil
from pathlib import Path

from cl_replay.common.files import write_json
from cl_replay.experiments.runs import MANIFEST, SELECTION
from cl_replay.results.file import RESULTS, results_in


def keep(sweep: Path, copy: Path) -> str:
    """Copies the finished runs, and says how many they are."""
    folders = [run["folder"] for run in json.loads((sweep / MANIFEST).read_text())["runs"]]
    finished = [(folder, results) for folder in folders if (results := results_in(sweep / folder)).get("complete")]
    for folder, results in finished:
        if data := results["settings"]["data"].get("init_args"):
            # The fingerprint identifies the data; where it lay is no one else's business.
            data["source"] = Path(data["source"]).name
        write_json(copy / folder / RESULTS, results)
    for name in (MANIFEST, SELECTION):
        if finished and (sweep / name).exists():
            shutil.copy(sweep / name, copy)
    return f"{len(finished)} of {len(folders)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path, help="a sweep's folder")
    parser.add_argument("copy", type=Path, help="a folder that does not exist yet")
    args = parser.parse_args()
    if args.copy.exists():
        parser.error(f"{args.copy} exists already")
    print(f"Kept {keep(args.sweep, args.copy)} runs.")


if __name__ == "__main__":
    main()
