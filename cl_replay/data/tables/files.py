"""Reads one file into a table. Every command reads its tables through `read_table`."""

import csv
import io
import re
import zlib
from contextlib import suppress
from functools import partial
from lzma import LZMAError
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import polars as pl
import polars.selectors as cs
from more_itertools import map_reduce
from python_calamine import CalamineError, CalamineWorkbook

from cl_replay.common.files import read_text
from cl_replay.common.limits import MAX_COLUMNS, MAX_TABLE_BYTES
from cl_replay.data.readers.reading import Reading
from cl_replay.data.summary import Summary
from cl_replay.data.tables.finding import WORKBOOKS, suffix_of
from cl_replay.data.tables.table import Table, plain_name
from cl_replay.errors import UsageError, listed, require

SEPARATORS = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "bar": "|"}
TOTALS = ("total", "totals", "grand total", "sum")
HEADER_LINES = 100
"""The header must be among this many lines at the start of the file."""
STRAY_QUOTE = re.compile(rb'(?:^|\t)"(?!(?:[^"\t]|"")*+"(?:\t|\r?$))', re.MULTILINE)
"""Finds a quotation mark that begins a tab-separated cell but does not enclose it. Such a file uses no quoting."""
DAMAGED = (
    pl.exceptions.PolarsError,
    CalamineError,
    csv.Error,
    OSError,
    EOFError,
    zlib.error,
    LZMAError,
    BadZipFile,
)


class Header(NamedTuple):
    """A line that may be the header, with the names that it has when it is split by one separator."""

    line: int
    separator: str
    names: set[str]


def read_table(path: Path, reading: Reading, summary: Summary, is_first: bool = True) -> Table:
    """Reads a table in any supported format.

    `is_first` marks the source's first table. That one decides which columns hold numbers, unless a trained model
    has decided it already.
    """
    require(path.is_file(), f"there is no table at {path}")
    size, suffix = path.stat().st_size, suffix_of(path)
    require(size <= MAX_TABLE_BYTES, f"{path} is over {MAX_TABLE_BYTES >> 30} GiB: divide it, and use --extend")
    try:
        if suffix == ".parquet":
            frame, first = pl.read_parquet(path, glob=False), 1
        elif suffix in (".json", ".jsonl", ".ndjson"):
            read = pl.read_json if suffix == ".json" else pl.read_ndjson
            frame, first = read(read_text(path).encode(), infer_schema_length=None), 1
        else:
            frame, first = _read_cells(path, reading, summary, is_first)
    except DAMAGED as error:
        raise UsageError(f"cannot read {path}: {str(error).splitlines()[0][:200]}") from error
    require(frame.width <= MAX_COLUMNS, f"{path} has {frame.width:,} columns; the limit is {MAX_COLUMNS:,}")
    # pandas stores its index as a column.
    frame = frame.drop(cs.matches(r"^(__index_level_\d+__|Unnamed: 0)$")).with_columns(
        cs.duration().dt.total_seconds()
    )
    require(frame.height, f"{path} has no rows below its header")
    is_row = ~_is_no_row(frame, path, summary)
    require(is_row.any(), f"{path} has no rows")
    return Table(path, frame.filter(is_row), is_row.arg_true() + first, reading.decimal)


def _read_cells(path: Path, reading: Reading, summary: Summary, is_first: bool) -> tuple[pl.DataFrame, int]:
    """Reads a text file or a workbook. Returns the frame, and the line number of its first row.

    Labels, ids and categories are read as text, since a guessed type would turn 007 into 7.
    """
    kinds = (reading.encoding or {}).get("kinds", {})
    texts = [reading.label, reading.id, reading.task_by, reading.text, reading.image, *(reading.categories or ())]
    texts += [name for name, kind in kinds.items() if kind == "category"]
    as_text = {plain_name(name) for name in texts if name}
    wanted = as_text | set(map(plain_name, [*kinds, *(reading.features or ()), *(reading.ignore or ())]))
    content = _choose_sheet(path, wanted, summary) if suffix_of(path) in WORKBOOKS else read_text(path).encode()
    line, separator, _ = _find_header(content, wanted, reading.separator or ",")
    newline = "\n" if b"\n" in content else "\r"
    content = content.split(newline.encode(), line)[-1]
    quote = None if separator == "\t" and STRAY_QUOTE.search(content) else '"'
    read = partial(pl.read_csv, content, separator=separator, quote_char=quote, eol_char=newline)
    # In a file with commas, a point is a decimal point. Numbers are then read at once, which is far quicker.
    if separator == "," and (is_first or kinds):
        with suppress(pl.exceptions.PolarsError):  # Then all is read as text, and a later check names the cell.
            numbers = [x for x in read(n_rows=100).select(cs.numeric()).columns if plain_name(x) not in as_text]
            return read(infer_schema=False, schema_overrides=dict.fromkeys(numbers, pl.Float64)), line + 2
    return read(infer_schema=False), line + 2


def _choose_sheet(path: Path, wanted: set[str], summary: Summary) -> bytes:
    """Returns the sheet that names the most `wanted` columns. It comes as CSV, so both are read alike."""
    book, sheets = CalamineWorkbook.from_path(path), {}
    for name in book.sheet_names:
        csv.writer(text := io.StringIO()).writerows(book.get_sheet_by_name(name).to_python(skip_empty_area=False))
        sheets[name] = text.getvalue().encode()
    by_count = map_reduce(sheets, lambda name: len(wanted & _find_header(sheets[name], wanted, ",").names))
    best = by_count[max(by_count)]
    require(
        len(best) == 1, f"{path}: data.label and the other columns could be on any of the sheets {listed(best)}"
    )
    summary.leave_out("the sheets", sheets, best)
    return sheets[best[0]]


def _find_header(content: bytes, wanted: set[str], stated: str) -> Header:
    """Returns the first line that names the most of the `wanted` columns. The `stated` separator wins a tie."""
    stated = SEPARATORS.get(stated, stated)
    require(len(stated.encode()) == 1, f"data.separator is one character, or tab, not {stated!r}")
    candidates = []
    for number, line in enumerate(content[: 2**20].splitlines()[:HEADER_LINES] or [b""]):
        for separator in (stated, *SEPARATORS.values()):
            [cells] = csv.reader([line.decode(errors="ignore")], delimiter=separator)
            candidates.append(Header(number, separator, set(map(plain_name, cells))))
    widest = max(len(each.names) for each in candidates)

    def merit(header: Header) -> tuple[int, ...]:
        is_wide = 2 * len(header.names - {""}) > widest  # A title fills only a few cells.
        return len(wanted & header.names), is_wide, -header.line, len(header.names)

    return max(candidates, key=merit)


def _is_no_row(frame: pl.DataFrame, path: Path, summary: Summary) -> pl.Series:
    """Marks the lines that hold no data: blank lines, rules, a repeated header, and a total at the end."""
    is_filler = pl.all_horizontal((~cs.string()).is_null(), cs.string().fill_null("").str.contains(r"^[-=_`\s]*$"))
    if frame.select(cs.string()).width == frame.width > 1:
        is_filler |= pl.all_horizontal(pl.nth(n).fill_null("") == name for n, name in enumerate(frame.columns))
    found = frame.select(is_filler).to_series()
    for row in (~found).arg_true().tail(1):
        if str(next(cell for cell in frame.row(row) if cell is not None)).strip(" :").lower() in TOTALS:
            found[row] = True
            summary.left_out.append(f"the total at the end of {path.name}")
    return found
