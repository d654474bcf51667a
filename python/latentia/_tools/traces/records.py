"""JSON Lines and CSV as records under one set of field names."""

import csv
import datetime
import functools
import itertools
import json
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import TextIO

from latentia._core import Error

Record = dict[str, object]
"""The fields that a row has values for. A CSV cell stays text."""

# Each field's own name comes first. The others are those of Azure's LLM inference traces, of
# BurstGPT, and of the usage records of model APIs.
_NAMES = {
    "input_length": (
        "inputlength",
        "contexttokens",
        "requesttokens",
        "inputtokens",
        "prompttokens",
    ),
    "output_length": (
        "outputlength",
        "generatedtokens",
        "responsetokens",
        "outputtokens",
        "completiontokens",
    ),
    "hash_ids": ("hashids",),
    "timestamp": ("timestamp",),
}
_SEPARATORS = ",;\t|"
# Far more than the ids of the longest prompt; it stops a binary file from being read whole.
_LONGEST_LINE = 16 * 2**20
_MOST_TITLE_LINES = 32
_LONGEST_SHOWN = 60
_NUMBER = re.compile(r"[+-]?(\d{1,40})([.]\d*)?([eE][+-]?\d+)?", re.ASCII)


def shown(value: object) -> str:
    """A value for a message: short, and ASCII whatever it holds."""
    text = json.dumps(value)
    return text if len(text) <= _LONGEST_SHOWN else text[:_LONGEST_SHOWN] + "..."


def number(value: object) -> int | float | None:
    """A finite JSON number, or one written as text."""
    if isinstance(value, str) and (match := _NUMBER.fullmatch(value)):
        value = float(value) if match[2] or match[3] else int(value)
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return value
    return None


def date(text: str) -> tuple[float, float] | None:
    """Seconds since 1970, read month first and day first. Without a zone, the time is UTC."""
    from dateutil import parser

    # The parser would make a date of 2,5 or of 1.200.
    if not re.search(r"\d[-/:]\d|\d\.\d+\.\d{4}\b|[A-Za-z]{3}", text):
        return None
    try:
        if re.match(r"\d{4}\D", text):  # After a year, the month always comes first.
            readings = [parser.parse(text)] * 2
        else:
            readings = [parser.parse(text, dayfirst=first) for first in (False, True)]
        zoned = (one.replace(tzinfo=one.tzinfo or datetime.timezone.utc) for one in readings)
        month_first, day_first = (one.timestamp() for one in zoned)
    except (ValueError, OverflowError):
        return None
    return month_first, day_first


class _Lines(Iterator[str]):
    """The lines that are neither blank nor comments. `number` is that of the latest one."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self.number = 0

    def __next__(self) -> str:
        while line := self._file.readline(_LONGEST_LINE):
            self.number += 1
            if "\0" in line:
                raise Error("this is not UTF-8 text; save the trace as UTF-8, uncompressed")
            if len(line) == _LONGEST_LINE:
                raise Error("the line is longer than 16 MiB")
            line = line.removeprefix("\ufeff")  # Files that were joined have a mark each.
            # Not any '#': a spreadsheet's #N/A at the start of a row is an error to report.
            if line.strip() and not line.lstrip().startswith(("# ", "//")):
                return line
        raise StopIteration


def read(file: TextIO) -> Iterator[tuple[int, Record]]:
    """Each row's line number and fields."""
    lines = _Lines(file)
    try:
        if (first := next(lines, None)) is None:
            return
        start, rest = lines.number, itertools.chain([first], lines)
        if first.lstrip().startswith("{"):
            rows: Iterator[Record] = map(_json_record, rest)
        elif header := next(
            filter(None, map(_csv_header, itertools.islice(rest, _MOST_TITLE_LINES + 1))), None
        ):
            rows = _csv_records(lines, *header)
        else:
            lines.number = start
            raise Error("expected one JSON object a line, or a CSV header that names input_length")
        for record in rows:
            yield lines.number, record
    except Error as error:
        raise Error(f"line {lines.number}: {error}") from None


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


@functools.lru_cache(maxsize=64)
def _places(names: tuple[str, ...]) -> dict[str, int]:
    """Where each field is among a header's or an object's names."""
    plain = [_plain(name) for name in names]
    places = {}
    for field, (own, *others) in _NAMES.items():
        wanted = [own] if own in plain else others
        found = [place for place, name in enumerate(plain) if name in wanted]
        if len(found) > 1:
            twins = " and ".join(shown(names[place].strip()) for place in found[:2])
            raise Error(f"{field} is given twice, as {twins}; keep one")
        if found:
            places[field] = found[0]
    return places


def _warn_of_unread_ids(names: Sequence[str]) -> None:
    if "hash_ids" not in _places(tuple(names)):
        for name in names:
            if "hash" in name.lower():
                warnings.warn(
                    f"{shown(name)} is not read; prefixes are shared by hash_ids", stacklevel=1
                )


def _json_record(line: str) -> Record:
    try:
        # Pairs, because a dict would hide a repeated key.
        pairs = json.loads(line, object_pairs_hook=tuple)
    except json.JSONDecodeError as error:
        raise Error(f"not valid JSON: column {error.pos + 1}: {error.msg}") from None
    except (ValueError, RecursionError):
        raise Error("not valid JSON: a number is too long, or the nesting too deep") from None
    if not isinstance(pairs, tuple):
        raise Error("each line must be one JSON object")
    names = tuple(name for name, _ in pairs)
    _warn_of_unread_ids(names)
    values = {field: pairs[place][1] for field, place in _places(names).items()}
    return {field: value for field, value in values.items() if value is not None}


def _csv_header(line: str) -> tuple[str, tuple[str, ...]] | None:
    """The separator and the columns, unless this is a title above the header."""
    csv.field_size_limit(_LONGEST_LINE)
    for separator in _SEPARATORS:
        columns = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        if any(_plain(column) in _NAMES["input_length"] for column in columns):
            return separator, tuple(columns)
    return None


def _csv_records(lines: _Lines, separator: str, columns: tuple[str, ...]) -> Iterator[Record]:
    places = _places(columns)
    _warn_of_unread_ids(columns)
    done = lines.number
    try:
        for row in csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True):
            done = lines.number
            cells = _with_list_joined([cell.strip() for cell in row], places.get("hash_ids"))
            if any(cells[len(columns) :]):
                raise Error(
                    f"the row has more cells than the header's {len(columns)}; quote hash_ids, or "
                    "write it in brackets"
                )
            if any(cells):
                cells += [""] * len(columns)
                yield {field: cells[place] for field, place in places.items() if cells[place]}
    except csv.Error as error:
        raise Error(
            f"a quote after line {done} is not closed where its cell ends ({error})"
        ) from None


def _with_list_joined(cells: list[str], first: int | None) -> list[str]:
    """An unquoted [1, 2, 3] in the column of the ids is one cell, though CSV makes it three."""
    if first is None or first >= len(cells) or not cells[first].startswith("["):
        return cells
    for last in range(first, len(cells)):
        if cells[last].endswith("]"):
            return [*cells[:first], " ".join(cells[first : last + 1]), *cells[last + 1 :]]
    raise Error("the bracket of hash_ids is not closed")
