"""One file of rows as a frame. Every command reads its tables through `read_table`."""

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
"""The header is looked for among so many lines."""
STRAY_QUOTE = re.compile(rb'(?:^|\t)"(?!(?:[^"\t]|"")*+"(?:\t|\r?$))', re.MULTILINE)
"""Begins a cell of a tab-separated file, and does not enclose it. Such a file does not quote its cells."""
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
    """A line that may name the columns. The best one compares highest."""

    known_names: int
    is_wide: bool
    minus_line: int
    cells: int
    separator: str


def read_table(path: Path, reading: Reading, summary: Summary, has_kinds: bool = True) -> Table:
    """`has_kinds` says that a column which parses as numbers is one, unless the settings or the model say not."""
    require(path.is_file(), f"there is no table at {path}")
    size, suffix = path.stat().st_size, suffix_of(path)
    require(size <= MAX_TABLE_BYTES, f"{path} is over {MAX_TABLE_BYTES >> 30} GiB: divide it, and use --extend")
    require(size, f"{path} is empty")
    try:
        if suffix == ".parquet":
            frame, first = pl.read_parquet(path, glob=False), 1
        elif suffix in (".json", ".jsonl", ".ndjson"):
            read = pl.read_json if suffix == ".json" else pl.read_ndjson
            frame, first = read(read_text(path).encode(), infer_schema_length=None), 1
        else:
            frame, first = _read_cells(path, reading, summary, has_kinds)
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


def _read_cells(path: Path, reading: Reading, summary: Summary, has_kinds: bool) -> tuple[pl.DataFrame, int]:
    """The frame, and the number of its first row. Cells stay text, since a guessed type would turn 007 into 7."""
    kinds = (reading.encoding or {}).get("kinds", {})
    texts = [reading.label, reading.id, reading.task_by, reading.text, reading.image, *(reading.categories or ())]
    texts += [name for name, kind in kinds.items() if kind == "category"]
    as_text = {plain_name(name) for name in texts if name}
    wanted = as_text | set(map(plain_name, [*kinds, *(reading.features or ()), *(reading.ignore or ())]))
    sheets = _sheets(path) if suffix_of(path) in WORKBOOKS else {"": read_text(path).encode()}
    headers = {name: _find_header(content, wanted, reading.separator) for name, content in sheets.items()}
    name, *others = [name for name, own in headers.items() if own[:2] == max(headers.values())[:2]]
    require(not others, f"{path}: the rows could be on any of the sheets {listed([name, *others])}: keep one")
    summary.leave_out("the sheets", sheets, [name])
    header, content = headers[name], sheets.pop(name)
    content = content[sum(map(len, content[: 2**20].splitlines(keepends=True)[: -header.minus_line])) :]
    read = partial(
        pl.read_csv,
        content,
        separator=header.separator,
        quote_char=None if header.separator == "\t" and STRAY_QUOTE.search(content) else '"',
        eol_char="\n" if b"\n" in content else "\r",
    )
    # In a file with commas, a point is a decimal point. Numbers are then read at once, which is far quicker.
    with suppress(pl.exceptions.PolarsError):  # The text will show which cell is in the way.
        if has_kinds and header.separator == ",":
            numbers = [x for x in read(n_rows=100).select(cs.numeric()).columns if plain_name(x) not in as_text]
            frame = read(infer_schema=False, schema_overrides=dict.fromkeys(numbers, pl.Float64))
            return frame, 2 - header.minus_line
    return read(infer_schema=False), 2 - header.minus_line


def _sheets(path: Path) -> dict[str, bytes]:
    """Each sheet of a workbook as CSV, so that both are read alike."""
    book, sheets = CalamineWorkbook.from_path(path), {}
    for name in book.sheet_names:
        csv.writer(text := io.StringIO()).writerows(book.get_sheet_by_name(name).to_python(skip_empty_area=False))
        sheets[name] = text.getvalue().encode()
    return sheets


def _find_header(content: bytes, wanted: set[str], stated: str | None) -> Header:
    """The first line that names the most of the columns that we were told of."""
    separators = [*SEPARATORS.values(), SEPARATORS.get(stated or ",", stated or ",")]
    require(len(separators[-1].encode()) == 1, f"data.separator is one character, or tab, not {stated!r}")
    lines = [
        (
            number,
            separator,
            set(map(plain_name, next(csv.reader([line.decode(errors="ignore")], delimiter=separator)))),
        )
        for number, line in enumerate(content[: 2**20].splitlines()[:HEADER_LINES] or [b""])
        for separator in separators
    ]
    widest = max(len(cells) for *_, cells in lines)
    return max(
        # With a single column no separator gives more cells, and the comma is as good as any.
        Header(
            len(wanted & cells),
            2 * len(cells - {""}) > widest,
            -number,
            len(cells),
            separator if len(cells) > 1 else ",",
        )
        for number, separator, cells in lines
    )


def _is_no_row(frame: pl.DataFrame, path: Path, summary: Summary) -> pl.Series:
    """Blank lines, rules, comments, a repeated header, and a total at the end."""
    texts = frame.select(cs.string())
    is_blank = frame.select(
        pl.all_horizontal((~cs.string()).is_null(), cs.string().fill_null("").str.contains(r"^[-=_`\s]*$"))
    )
    found = is_blank.to_series()
    if texts.width == frame.width > 1:
        is_header = pl.all_horizontal(pl.nth(n).fill_null("") == name for n, name in enumerate(frame.columns))
        is_comment = pl.nth(0).str.starts_with("#") & pl.all_horizontal((~cs.first()).is_null())
        found |= frame.select((is_header | is_comment).fill_null(False)).to_series()
    for row in (~found).arg_true().tail(1):
        if str(next(cell for cell in frame.row(row) if cell is not None)).strip(" :").lower() in TOTALS:
            found[row] = True
            summary.left_out.append(f"the total at the end of {path.name}")
    return found
