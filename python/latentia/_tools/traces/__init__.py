"""Request traces: what their fields mean, under the names that publishers give them."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from latentia._core import Error
from latentia._tools.traces import records
from latentia._tools.traces.records import Record, shown

_LONGEST = 2**31 - 1
_LOWEST_ID, _ID_RANGE = -(2**63), 2**64


@dataclass(frozen=True, slots=True)
class Request:
    line: int
    input_length: int
    output_length: int
    hash_ids: list[int]
    arrivals: tuple[float, float]
    """Seconds or any other unit. A date such as 01/02/2024 is read month first, then day first."""


@dataclass
class TraceFile:
    path: Path
    requests: list[Request] = field(default_factory=list)
    """In order of arrival."""
    empty_lines: list[int] = field(default_factory=list)
    """The lines of requests without input tokens, which is how logs record a failed call."""


def read_trace(path: str | os.PathLike[str], limit: int | None = None) -> TraceFile:
    """The first `limit` requests of JSON Lines or CSV. An error gives the line and the cause."""
    trace = TraceFile(Path(path))
    try:
        with trace.path.open(encoding="utf-8", errors="replace") as file:
            for request in _requests(records.read(file)):
                if request.input_length == 0:
                    trace.empty_lines.append(request.line)
                    continue
                trace.requests.append(request)
                if len(trace.requests) == limit:
                    break
        if not trace.requests:
            raise Error(
                "the trace holds no requests" + " with input tokens" * bool(trace.empty_lines)
            )
        trace.requests = _in_order(trace.requests)
    except Error as error:
        raise Error(f"{path}: {error}") from None
    return trace


def check_block_size(trace: TraceFile, block_size: int) -> None:
    """Too many ids for a prompt is an error. Too few is legal, but loses prefix hits."""
    short = []
    for request in trace.requests:
        ids, tokens = len(request.hash_ids), request.input_length
        if ids > (blocks := -(-tokens // block_size)):
            raise Error(
                f"{trace.path}: line {request.line}: hash_ids has {ids} ids, but {tokens} tokens "
                f"make {blocks} blocks of {block_size}; is --block-size right?"
            )
        if 0 < ids < tokens // block_size:
            short.append(request)
    if short:
        first = short[0]
        warnings.warn(
            f"hash_ids covers only part of the prompt in {len(short)} of {len(trace.requests)} "
            f"requests: on line {first.line}, {len(first.hash_ids) * block_size} of "
            f"{first.input_length} tokens. If an id stands for more than {block_size} tokens, set "
            "--block-size",
            stacklevel=1,
        )


def _requests(rows: Iterable[tuple[int, Record]]) -> Iterator[Request]:
    arrivals = 0.0, 0.0
    for line, record in rows:
        try:
            lengths = _length(record, "input_length"), _length(record, "output_length")
            if "timestamp" in record:  # A row without one stays behind the row above it.
                arrivals = _arrivals(record["timestamp"])
            yield Request(line, *lengths, _hash_ids(record), arrivals)
        except Error as error:
            raise Error(f"line {line}: {error}") from None


def _length(record: Record, name: str) -> int:
    if (value := record.get(name)) is None:
        raise Error(f"{name} is missing")
    # 6.000 is six thousand in some spreadsheets and six in others.
    if isinstance(value, str) and re.search(r"\d[.,]\d{3}$", value):
        raise Error(f"{name} is {shown(value)}; write it with digits only")
    number = records.number(value)
    if number is None or not 0 <= number <= _LONGEST or number != int(number):
        raise Error(f"{name} is {shown(value)}; it must be a whole number from 0 to {_LONGEST}")
    return int(number)


def _hash_ids(record: Record) -> list[int]:
    value = record.get("hash_ids", [])
    if isinstance(value, str):
        value = re.findall(r"[^\[\](),;|\s]+", value)
    if not isinstance(value, list):
        raise Error(f"hash_ids is {shown(value)}; it must be a list of whole numbers")
    ids = []
    for item in value:
        # A float has lost digits, so that different blocks could seem to be the same.
        number = records.number(item)
        if not isinstance(number, int) or not _LOWEST_ID <= number < _ID_RANGE:
            raise Error(f"hash_ids holds {shown(item)}; each must be a whole number of 64 bits")
        ids.append(number % _ID_RANGE)
    return ids


def _arrivals(value: object) -> tuple[float, float]:
    if (number := records.number(value)) is not None:
        return number, number
    if isinstance(value, str) and (readings := records.date(value)):
        return readings
    raise Error(f"timestamp is {shown(value)}; it must be a number, or a date and time")


def _in_order(requests: list[Request]) -> list[Request]:
    month_first = sorted(requests, key=lambda request: request.arrivals[0])
    day_first = sorted(requests, key=lambda request: request.arrivals[1])
    for one, other in zip(month_first, day_first, strict=True):
        if one is not other:
            raise Error(
                f"the order of lines {one.line} and {other.line} depends on whether a date starts "
                "with its day or its month; write dates as 2024-01-31"
            )
    return month_first
