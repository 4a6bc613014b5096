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

NUMBERS, CATEGORIES = [f"n{n}" for n in range(24)], [f"c{n}" for n in range(4)]


def write_table(path: Path, rows: int) -> None:
    """30 columns."""
    rng = np.random.default_rng(0)
    columns = {name: rng.normal(size=rows).round(4) for name in NUMBERS}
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
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    print(
        "| rows | Polars, s | ours, s | ratio (range) | Polars, MiB | ours, MiB |\n|---:|---:|---:|---:|---:|---:|"
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        small, path = Path(folder, "small.csv"), Path(folder, "rows.csv")
        pool.apply(write_table, (small, 1000))
        for rows in args.rows:
            pool.apply(write_table, (path, rows))
            pairs = [
                [pool.apply(measure, (load, small, path)) for load in (polars_alone, ours)]
                for _ in range(args.repeats)
            ]
            (their_time, their_size), (our_time, our_size) = np.median(pairs, axis=0)
            ratios = [own[0] / theirs[0] for theirs, own in pairs]
            ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(
                f"| {rows:,} | {their_time:.2f} | {our_time:.2f} | {ratio} | {their_size:,.0f} | {our_size:,.0f} |"
            )


if __name__ == "__main__":
    main()
