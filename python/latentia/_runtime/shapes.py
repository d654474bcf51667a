"""The steps that start-up runs: the largest one, and one for each graph."""

import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from latentia._core import Error
from latentia._ops.config import Config


class Request(NamedTuple):
    """A request's part of a step."""

    pages: Sequence[int]
    """Enough for the cached and the new tokens."""
    cached: int
    """Tokens that are in the cache before the step."""
    token_ids: Sequence[int]
    """The new tokens."""


class WindowRequest(NamedTuple):
    """A `Request` of a model with a window."""

    pages: Sequence[int]
    cached: int
    token_ids: Sequence[int]
    window_pages: Sequence[int]
    """As `pages`, from the window's pool. Those that `Window.slide` has released may be -1."""


class SkippedWarmUp(UserWarning):
    """A decode shape has no graph. Its steps take a larger one, or run without."""


class GraphShape(NamedTuple):
    q_len: int
    batch: int

    @property
    def tokens(self) -> int:
        return self.q_len * self.batch

    def warn_skipped(self, reason: str) -> None:
        message = f"no warm-up for batch size {self.batch}, draft length {self.q_len - 1}: {reason}"
        warnings.warn(message, SkippedWarmUp, stacklevel=2)


def _default_buckets(max_batch: int) -> list[int]:
    """Padding at most doubles a small batch, and adds at most a quarter to a large one."""
    buckets = [1]
    while (last := buckets[-1]) < max_batch:
        buckets.append(min(last + min(last, max(32, last // 128 * 32)), max_batch))
    return buckets


def graph_shapes(
    config: Config, buckets: Iterable[int] | None, draft_length: int
) -> list[GraphShape]:
    """Those within the limits, the largest first. Each of the others gets a warning."""
    buckets = _default_buckets(config.max_batch) if buckets is None else list(buckets)
    if not all(type(batch) is int and batch > 0 for batch in buckets):
        raise Error(f"batch_buckets is {buckets!r}; it must hold positive integers")
    if type(draft_length) is not int or draft_length < 0:
        raise Error(f"draft_length is {draft_length!r}; it must be an integer, at least 0")

    shapes = []
    for shape in sorted({GraphShape(q, batch) for q in (1, 1 + draft_length) for batch in buckets}):
        if shape.batch > config.max_batch:
            shape.warn_skipped(f"max_batch is {config.max_batch}")
        elif shape.tokens > config.max_tokens:
            shape.warn_skipped(f"it has {shape.tokens} tokens; max_tokens is {config.max_tokens}")
        elif shape.q_len > config.max_context:
            shape.warn_skipped(f"max_context is {config.max_context}")
        else:
            shapes.append(shape)
    return sorted(shapes, key=lambda shape: shape.tokens, reverse=True)


def largest_step(config: Config, sparse: bool) -> tuple[list[Request], int]:
    """The most requests and tokens at once, the first at the longest context, and their pages.

    Every page of context is page 0, which is only read, so the count follows the step's tokens.
    A `sparse` step needs most when all requests but the second are long, since their rows must
    then be copied together.
    """
    batch = min(config.max_batch, config.max_tokens)
    requests: list[Request] = []
    tokens_left, pages = config.max_tokens, 1
    for later_requests in reversed(range(batch)):
        count = min(tokens_left - later_requests, config.max_context)
        is_long = not requests or (sparse and len(requests) > 1)
        cached = config.max_context - count if is_long else 0
        read_only = cached // config.page_size
        written = -(-(cached + count) // config.page_size) - read_only
        requests.append(
            Request([0] * read_only + [*range(pages, pages + written)], cached, [0] * count)
        )
        tokens_left -= count
        pages += written
    return requests, pages
