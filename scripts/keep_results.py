"""Copy a sweep without its checkpoints and logs. `cl-replay report` reads the copy."""

import argparse
import json
import shutil
from pathlib import Path

from cl_replay.experiments.runs import MANIFEST, SELECTION, read_results
from cl_replay.files import write_json


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path, help="a finished sweep's folder")
    parser.add_argument("copy", type=Path, help="a folder that does not exist yet")
    args = parser.parse_args()
    if args.copy.exists():
        parser.error(f"{args.copy} exists already")
    folders = [run["folder"] for run in json.loads((args.sweep / MANIFEST).read_text())["runs"]]
    runs = {folder: read_results(args.sweep / folder / "results.json") for folder in folders}
    for folder, results in runs.items():
        if data := results["settings"]["data"].get("init_args"):
            # The fingerprint identifies the data; where it lay is no one else's business.
            data["source"] = Path(data["source"]).name
        write_json(args.copy / folder / "results.json", results)
    for name in (MANIFEST, SELECTION):
        if (args.sweep / name).exists():
            shutil.copy(args.sweep / name, args.copy)


if __name__ == "__main__":
    main()
