"""Parses a table's columns as words, numbers or dates. A spelling that can mean two things is refused."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from cl_replay.data.tables.serving import MISSING
from cl_replay.errors import UsageError, listed, require

LARGEST = 1e30
NUMBER = (
    r"^(?<before>[-+(\p{Sc}\s]*)(?<digits>[.,]?\d(?:[\d.,'\u{2019} ]*[\d.,])?(?:[eE][-+]?\d+)?)"
    r"(?<after>[-)%\p{Sc}\p{L}°/\s]{0,12})$"
)
"""Matches a number with any sign, currency or unit around it."""
BY_DECIMAL_MARK = {
    ".": r"^[-+]?(\d*|[1-9]\d{0,2}([,'\u{2019} ]\d{3})+)(\.\d*)?([eE][-+]?\d+)?$",
    ",": r"^[-+]?(\d*|[1-9]\d{0,2}([.'\u{2019} ]\d{3})+)(,\d*)?([eE][-+]?\d+)?$",
}
NO_NUMBER = "which is no number like the others: mend it, or name the column in data.categories or data.ignore"
DATE_FORMS = (
    *("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%B-%Y", "%B-%d-%Y", "%Y-%m", "%B-%Y", "%Y%m%d"),
    *("%y-%m-%d", "%d-%m-%y", "%m-%d-%y", "%d-%B-%y"),
)


@dataclass
class Table:
    path: Path
    frame: pl.DataFrame
    row_numbers: pl.Series
    """The number of each row, as a spreadsheet would show it."""
    decimal: str | None = None

    def __post_init__(self) -> None:
        self._columns = defaultdict(list)
        for column in self.frame:
            self._columns[plain_name(column.name.split("_duplicated_")[0])].append(column)

    def __len__(self) -> int:
        return self.frame.height

    def __contains__(self, name: str) -> bool:
        return plain_name(name) in self._columns

    def column(self, name: str) -> pl.Series:
        if name not in self:
            raise UsageError(f"{self.path} has no column {name!r}, but {listed(map(repr, self.frame.columns), 12)}")
        values, *others = self._columns[plain_name(name)]
        require(not others, f"{self.path} has several columns named {name!r}: rename one")
        require(
            is_plain(values), f"{self.path}: the column {name!r} holds {values.dtype}, not one value for each row"
        )
        return values

    def refuse(self, name: str, is_bad: pl.Series, problem: str) -> None:
        """Raises an error that names the first row for which `is_bad` is true, if there is one."""
        if count := is_bad.sum():
            first = is_bad.arg_true()[0]
            value, more = self.texts(name)[first][:40], f" (and {count - 1:,} more rows)" if count > 1 else ""
            shown = repr(value) if value else "empty"
            raise UsageError(f"{self.path}, row {self.row_numbers[first]}{more}: {name} is {shown}, {problem}")

    def texts(self, name: str) -> pl.Series:
        """Returns a column as text, whatever the file's format. A null becomes an empty string."""
        return self.column(name).cast(pl.String).fill_null("")

    def words(self, name: str) -> pl.Series:
        """Returns a column as names, which come out the same whichever program saved the file."""
        return by_distinct(self.texts(name), _plain_words)

    def filled(self, name: str) -> pl.Series:
        """Returns the `words` of a column, and refuses an empty cell."""
        words = self.words(name)
        self.refuse(name, words == "", "and every row needs one: fill it in, or drop the row")
        return words

    def numbers(self, names: list[str]) -> dict[str, pl.Series]:
        """Returns these columns as numbers, with null where a value is missing.

        A value such as `1.050` is read with the decimal mark that the other columns use, or else with
        `data.decimal`.
        """
        readings, found = {name: self._readings(name) for name in names}, {}
        marks = {mark for own in readings.values() if len(own) == 1 for mark in own}
        mark = marks.pop() if len(marks) == 1 else self.decimal
        for name, own in readings.items():
            values, *others = own.values()
            if others and not mark:
                self.refuse(name, values != others[0], "which can mean two numbers: set data.decimal to . or ,")
            found[name] = own.get(mark or "", values)
            self.refuse(name, found[name].abs() > LARGEST, f"which is over {LARGEST:g} in size")
        return found

    def dates(self, name: str, form: str | None) -> pl.Series:
        """Parses a column by the format `form`, or by the one that fits all cells. Times of day are dropped."""
        texts = self.words(name)
        distinct = texts.unique()
        try:
            found = [distinct.str.to_date(form, strict=False)] if form else date_readings(distinct)
        except pl.exceptions.PolarsError as error:
            raise UsageError(f"data.date_format: {form!r} does not work: {str(error)[:200]}") from error
        best = min(found, key=pl.Series.null_count)
        dates = texts.replace_strict(distinct, best.set(best.dt.year() < 1000, None), return_dtype=pl.Date)
        remedy = "set data.date_format, such as '%d.%m.%Y'"
        self.refuse(name, dates.is_null(), f"which is no date like the others: mend it, or {remedy}")
        for other in (each for each in found if not each.has_nulls()):
            self.refuse(
                name, texts.is_in(distinct.filter(other != best).implode()), f"which can mean two days: {remedy}"
            )
        return dates

    def _readings(self, name: str) -> dict[str, pl.Series]:
        """Returns the column's numbers for each decimal mark that fits all of its cells."""
        column = self.column(name)
        if column.dtype.is_numeric():
            values = column.cast(pl.Float64).fill_nan(None)
            is_whole = (values.head(1000) == values.head(1000).round()).all()
            return dict.fromkeys(".," if is_whole else ".", values)
        texts, factor = column.cast(pl.String), pl.Series([1.0])
        if texts.str.contains(r"[^\d.,eE+-]|\D$|^$").any():
            texts, factor = self._undecorated(name, texts)
        fits = {mark: texts.str.contains(pattern) for mark, pattern in BY_DECIMAL_MARK.items()}
        self.refuse(name, ~max(fits.values(), key=pl.Series.sum), NO_NUMBER)
        return {mark: _parsed(texts, mark) * factor for mark, own in fits.items() if own.all()}

    def _undecorated(self, name: str, texts: pl.Series) -> tuple[pl.Series, pl.Series]:
        """Strips signs and units, and refuses a cell whose unit differs from the others'.

        Returns each cell's digits, and the factor that its sign and any percent sign stand for.
        """
        parts = number_parts(texts)
        is_missing = texts.fill_null("").str.strip_chars().str.to_lowercase().is_in(MISSING)
        usual = parts["unit"].drop_nulls().mode().sort().first()
        self.refuse(name, ~is_missing & (parts["digits"].is_null() | (parts["unit"] != usual)), NO_NUMBER)
        return parts["digits"], (1 - 2 * parts["is_negative"].cast(pl.Float64)) / (100 if usual == "%" else 1)


def plain_name(name: str) -> str:
    return name.strip().casefold()


def is_plain(column: pl.Series) -> bool:
    kind = column.dtype
    return (
        kind.is_numeric() or kind.is_temporal() or kind in (pl.String, pl.Boolean, pl.Categorical, pl.Enum, pl.Null)
    )


def number_parts(texts: pl.Series) -> pl.DataFrame:
    """Splits each text into `digits`, `unit` and `is_negative`. All are null for a text that is not a number."""
    parts = texts.str.normalize("NFKC").str.strip_chars().str.replace("\u2212", "-").str.extract_groups(NUMBER)
    around = pl.col("before") + pl.col("after")
    return parts.struct.unnest().select(
        "digits",
        unit=around.str.replace_all(r"[-+()\s]", ""),
        is_negative=pl.col("before").str.contains("[-(]") | (pl.col("after") == "-"),
    )


def date_readings(texts: pl.Series) -> list[pl.Series]:
    """Parses the texts once for each of `DATE_FORMS`, with null where a text does not fit the format."""
    days = texts.str.replace(r"[T ]\d\d?:\d\d.*$", "").str.replace_all(r"[-/., ]+", "-")
    found = (days.str.to_date(form, strict=False) for form in DATE_FORMS)
    return [dates.set(~dates.dt.year().is_between(1900, 2200), None) for dates in found]


def by_distinct(values: pl.Series, function: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """Returns `function(values)`, but computes it only once for each distinct value."""
    distinct = values.unique()
    results = function(distinct)
    return (
        values if results.equals(distinct) else values.replace_strict(distinct, results, return_dtype=results.dtype)
    )


def _parsed(digits: pl.Series, decimal_mark: str) -> pl.Series:
    without_thousands = digits.str.replace_all(f"[^{decimal_mark}\\deE+-]", "")
    return without_thousands.str.replace(",", ".").cast(pl.Float64, strict=False)


def _plain_words(texts: pl.Series) -> pl.Series:
    """Writes 3.0 as 3 and TRUE as true, as another program would save them, unless that would merge two values."""
    texts = texts.str.strip_chars().str.normalize("NFC")
    plain = (
        texts.str.replace(r"^(-?\d+)\.0+$", "${1}")
        .str.replace("^(?i)true$", "true")
        .str.replace("^(?i)false$", "false")
    )
    return plain if plain.n_unique() == texts.n_unique() else texts
