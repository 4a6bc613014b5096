"""One file of rows, and its columns as numbers, labels, categories or dates."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from cl_replay.common.limits import MAX_CLASSES, MAX_COLUMNS, MAX_TABLE_BYTES
from cl_replay.data.readers.reading import listed
from cl_replay.data.tables.settings import SEPARATORS, TableSettings
from cl_replay.errors import UsageError, require

MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\\n"]
LARGEST = 1e30
NO_NUMBER = "which is no number: mend it, or set data.decimal, or name the column in data.categories or data.ignore"
PERIODS = {"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m", "quarter": "%Y-Q%q", "year": "%Y"}


@dataclass
class Table:
    path: Path
    frame: pl.DataFrame
    row_numbers: np.ndarray
    """As a spreadsheet shows them."""
    decimal: str | None = None

    @classmethod
    def read(cls, path: Path, settings: TableSettings, is_first: bool = False) -> "Table":
        """Rows with no value at all are dropped. `is_first` says that this table decides its columns' kinds."""
        require(path.is_file(), f"there is no table at {path}")
        size, suffix = path.stat().st_size, path.suffix.lower()
        require(size <= MAX_TABLE_BYTES, f"{path} is over {MAX_TABLE_BYTES >> 30} GiB: divide it, and use --extend")
        require(size, f"{path} is empty")
        try:
            if suffix == ".parquet":
                frame, first = pl.read_parquet(path, glob=False), 1
            elif suffix in (".jsonl", ".ndjson"):
                frame, first = pl.read_ndjson(path.read_bytes(), infer_schema_length=None), 1
            else:
                frame, first = _read_csv(path, settings, is_first), 2
        except pl.exceptions.PolarsError as error:
            raise UsageError(
                f"cannot read {path}: {str(error).splitlines()[0][:200]}{_remedy(error, suffix)}"
            ) from error
        require(not {"\0", "\ufffd"} & set("".join(frame.columns)), f"{path} is not UTF-8 text: save it so")
        require(frame.width <= MAX_COLUMNS, f"{path} has {frame.width:,} columns; the limit is {MAX_COLUMNS:,}")
        require(frame.height, f"{path} has no rows below its first line. Lines must end in LF or CRLF")
        is_used = frame.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
        if frame.dtypes[0] == pl.String and frame.width > 1:  # A line of spaces fills the first column.
            has_others = frame[:, 1:].select(pl.any_horizontal(pl.all().is_not_null())).to_series()
            is_used = (
                has_others if has_others.all() else has_others | (frame[:, 0].fill_null("").str.strip_chars() != "")
            )
        require(is_used.any(), f"{path} has no rows")
        return cls(path, frame.filter(is_used), np.flatnonzero(is_used.to_numpy()) + first, settings.decimal)

    def __len__(self) -> int:
        return self.frame.height

    def find(self, name: str) -> str | None:
        """The file's own spelling of a column's name."""
        found = [own for own in self.frame.columns if plain_name(own.split("_duplicated_")[0]) == plain_name(name)]
        require(len(found) < 2, f"{self.path} has {len(found)} columns named {name!r}: rename one")
        return found[0] if found else None

    def column(self, name: str, role: str = "") -> pl.Series:
        """`role` is the setting that names it."""
        if (own := self.find(name)) is None:
            found = self.frame.columns
            hint = "" if len(found) > 1 else ". If another character separates them, set data.separator"
            raise UsageError(
                f"{self.path} has no column {name!r}{f' (data.{role})' if role else ''}. "
                f"Its first line must name the columns, and names {listed(map(repr, found), 12)}{hint}"
            )
        values = self.frame[own]
        is_plain = not values.dtype.is_nested() and values.dtype != pl.Binary
        require(is_plain, f"{self.path}: the column {name!r} holds {values.dtype}, not one value for each row")
        return values

    def refuse(self, name: str, is_bad: pl.Series, problem: str) -> None:
        if count := is_bad.sum():
            first = is_bad.arg_true()[0]
            value, more = self.column(name)[first], f" (and {count - 1:,} more rows)" if count > 1 else ""
            shown = "empty" if value in (None, "") else repr(listed([value]))
            raise UsageError(f"{self.path}, row {self.row_numbers[first]}{more}: {name} is {shown}, {problem}")

    def words(self, name: str, role: str = "") -> pl.Series:
        """Each value in one spelling, whatever the file's format: 3.0 is 3, and TRUE is true. Null is empty."""
        return by_distinct(self.column(name, role).cast(pl.String).fill_null(""), plain_words)

    def numbers(self, names: list[str]) -> list[pl.Series]:
        """Null where a value is missing."""
        columns = pl.DataFrame({str(number): self.column(name) for number, name in enumerate(names)})
        if self.decimal == ",":
            columns = columns.with_columns(pl.col(pl.String).str.replace_many([",", "."], [".", ","]))
        found = []
        for name, given, values in zip(names, columns, columns.cast(pl.Float64, strict=False), strict=True):
            if values.null_count() > given.null_count():
                texts = given.str.strip_chars()
                values = texts.cast(pl.Float64, strict=False)
                self.refuse(
                    name, values.is_null() & ~texts.fill_null("").str.to_lowercase().is_in(MISSING), NO_NUMBER
                )
            if max(values.max() or 0, -(values.min() or 0)) > LARGEST:  # type: ignore[operator]
                self.refuse(name, values.fill_nan(0).abs() > LARGEST, f"which is over {LARGEST:g} in size")
            found.append(values.fill_nan(None) if values.is_nan().any() else values)
        return found

    def labels(self, name: str) -> pl.Series:
        labels = self.words(name, "label")
        names = labels.unique(maintain_order=True)
        require(len(names) <= MAX_CLASSES, f"{self.path} has {len(names):,} classes; the limit is {MAX_CLASSES:,}")
        are_numbers = names.cast(pl.Float64, strict=False).is_finite().fill_null(False)
        is_gap = names.str.to_lowercase().is_in(MISSING)
        is_numeric = bool(are_numbers.any() and (are_numbers | is_gap).all())
        for is_bad, problem in (
            (is_gap if is_numeric else names == "", "so it has no class: label it, or drop it"),
            (names == self.column(name).name.strip(), "as in a repeated heading: drop that row"),
            (are_numbers & names.str.contains(".", literal=True) & is_numeric, "which is a quantity, not a class"),
        ):
            if is_bad.any():
                self.refuse(name, labels.is_in(names.filter(is_bad).implode()), problem)
        return labels

    def periods(self, name: str, period: str, form: str | None) -> pl.Series:
        """The names of each date's period, which sort by time. A time zone is left as it is written."""

        def of(texts: pl.Series) -> pl.Series:
            dates = texts.str.to_date(form, strict=False) if form else as_dates(texts, "%Y-%m-%d")
            return dates.dt.strftime(PERIODS[period]).set(dates.dt.year() < 1000, None)

        try:
            periods = by_distinct(self.words(name, "task_by"), of)
        except pl.exceptions.PolarsError as error:
            raise UsageError(f"data.date_format: {form!r} does not work: {str(error)[:200]}") from error
        problem = f"which is no date of the form {form or '2024-12-31'}: set data.date_format, such as '%d.%m.%Y'"
        self.refuse(name, periods.is_null(), problem)
        return periods


def plain_name(name: str) -> str:
    return name.strip().casefold()


def plain_words(texts: pl.Series) -> pl.Series:
    texts = texts.str.strip_chars().str.normalize("NFC").str.replace(r"^(-?\d+)\.0+$", "${1}")
    return texts.str.replace("^(?i)true$", "true").str.replace("^(?i)false$", "false")


def as_dates(texts: pl.Series, form: str) -> pl.Series:
    """Null where a text is no date. Any time is cut off, and the hyphens of `form` stand for `/` and `.` too."""
    days = texts.str.replace_many(["T", "/", "."], [" ", "-", "-"]).str.split(" ").list.first()
    return days.str.to_date(form, strict=False)


def by_distinct(values: pl.Series, function: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """`function(values)`, worked out once for each distinct value."""
    distinct = values.unique()
    results = function(distinct)
    is_same = results.equals(distinct, check_dtypes=True)
    return values if is_same else values.replace_strict(distinct, results, return_dtype=results.dtype)


def _read_csv(path: Path, settings: TableSettings, is_first: bool) -> pl.DataFrame:
    """As text, since a guessed type would turn the label 007 into 7. Clean inputs are quicker read as numbers."""
    separator = settings.separator or ("tab" if path.suffix.lower() == ".tsv" else ",")
    read = partial(pl.read_csv, path, separator=SEPARATORS.get(separator, separator), glob=False)
    if is_first and not (settings.text or settings.image or settings.decimal):
        named = [settings.label, settings.id, settings.task_by, *(settings.categories or ())]
        as_text = {plain_name(name) for name in named if name}
        with suppress(pl.exceptions.PolarsError):  # The text will show which cell is in the way.
            kinds = read(n_rows=100).schema.items()
            numbers = {
                name: pl.Float64 for name, kind in kinds if kind.is_numeric() and plain_name(name) not in as_text
            }
            return read(infer_schema=False, schema_overrides=numbers)
    return read(infer_schema=False)


def _remedy(error: Exception, suffix: str) -> str:
    if suffix in (".jsonl", ".ndjson"):
        return ". Each line must be one JSON object, in UTF-8, with null for a missing value"
    if "utf-8" in str(error).lower():
        return ". Save it as UTF-8"
    if "more fields" in str(error):
        return ". Its first line must name all columns, and data.separator must be the character between them"
    return ". Check its quotes, and data.separator" if "CSV" in str(error) or "parse" in str(error) else ""
