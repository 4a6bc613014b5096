"""The hourly bike rentals of "Event labeling combining ensemble detectors and background knowledge", as classes.

`table` writes them with demand in three classes, and without the counts that give it away. `boosting` retrains
scikit-learn's gradient boosting on all earlier months of that table, and scores it on each next month.
"""

import argparse

import numpy as np
import polars as pl
from sklearn.ensemble import HistGradientBoostingClassifier


def write_table(hours: str, output: str, year: int | None) -> None:
    frame = pl.read_csv(hours, infer_schema=False).select(pl.all().str.strip_chars())  # A cell has a stray space.
    count = pl.col("cnt").cast(int)
    demand = (
        pl.when(count < 50).then(pl.lit("low")).when(count < 200).then(pl.lit("medium")).otherwise(pl.lit("high"))
    )
    frame = frame.with_columns(demand=demand).drop("instant", "casual", "registered", "cnt")
    frame.filter(pl.col("dteday").str.starts_with(str(year or ""))).write_csv(output)


def boosting(table: str, seed: int) -> list[float]:
    """The accuracy on each month from the second."""
    frame = pl.read_csv(table)
    months = frame["dteday"].str.head(7).rank("dense").to_numpy()
    x, y = frame.drop("dteday", "demand").to_numpy(), frame["demand"].to_numpy()
    model = HistGradientBoostingClassifier(random_state=seed)
    return [
        model.fit(x[months < month], y[months < month]).score(x[months == month], y[months == month])
        for month in np.unique(months)[1:]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    table = commands.add_parser("table")
    table.add_argument("hours", help="the data set's hour.csv")
    table.add_argument("output")
    table.add_argument("--year", type=int)
    trees = commands.add_parser("boosting")
    trees.add_argument("table")
    trees.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    if args.command == "table":
        return write_table(args.hours, args.output, args.year)
    for seed in range(args.seeds):
        accuracies = 100 * np.array(boosting(args.table, seed))
        print(f"seed {seed}: all months {accuracies.mean():.2f}, the last 12 {accuracies[-12:].mean():.2f}")


if __name__ == "__main__":
    main()
