"""The time and memory that a table takes to load, beside Polars' own read and encoding."""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

NUMBERS, CATEGORIES = "^n.*$", [f"c{n}" for n in range(4)]


def write_table(path: Path, rows: int, width: int = 30) -> None:
    rng = np.random.default_rng(rows)
    columns = {f"n{n}": rng.normal(size=rows).round(4) for n in range(width - 6)}
    columns |= {name: rng.choice([f"kind {n}" for n in range(8)], rows) for name in CATEGORIES}
    pl.DataFrame(columns | {"month": rng.integers(1, 13, rows), "y": rng.integers(0, 5, rows)}).write_csv(path)


def polars_alone(path: Path) -> None:
    frame, numbers = pl.read_csv(path), pl.col(NUMBERS)
    scaled = frame.drop("month", "y").with_columns((numbers - numbers.mean()) / numbers.std())
    scaled.to_dummies(CATEGORIES).cast(pl.Float32).to_numpy(order="c")


def ours(path: Path) -> None:
    from cl_replay.data import TaskStream

    TaskStream(path, label="y", task_by="month", seed=0).setup()


def measure(load, small: Path, path: Path) -> tuple[float, float]:
    """Seconds, and MiB at the peak. A small table comes first, so that imports count for neither."""
    load(small)
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    load(path)
    return time.perf_counter() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sizes", nargs="+", default=["200000x30", "2000000x30", "20000x300", "20000x3000"], help="rows x columns"
    )
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print(
        "| rows | columns | Polars, s | ours, s | ratio (range) | Polars, MiB | ours, MiB |\n"
        "|---:|---:|---:|---:|---:|---:|---:|"
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        small, path = Path(folder, "small.csv"), Path(folder, "rows.csv")
        pool.apply(write_table, (small, 1000))
        for rows, width in (map(int, size.split("x")) for size in args.sizes):
            pool.apply(write_table, (path, rows, width))
            pairs = [
                [pool.apply(measure, (load, small, path)) for load in (polars_alone, ours)]
                for _ in range(args.repeats)
            ]
            (their_time, their_size), (our_time, our_size) = np.median(pairs, axis=0)
            ratios = [own[0] / theirs[0] for theirs, own in pairs]
            ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(
                f"| {rows:,} | {width:,} | {their_time:.2f} | {our_time:.2f} | {ratio} "
                f"| {their_size:,.0f} | {our_size:,.0f} |"
            )


if __name__ == "__main__":
    main()
