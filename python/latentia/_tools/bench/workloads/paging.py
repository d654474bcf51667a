"""Where a workload's keys lie in its cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from latentia._tools.bench.cases import Case


def count_pages(lengths: Sequence[int], page: int) -> int:
    return sum(-(-length // page) for length in lengths)


def shuffled_table(lengths: Sequence[int], page: int, device: torch.device) -> Tensor:
    """A block table that uses each of `count_pages` pages once, and is padded with -1."""
    starts = torch.arange(0, max(lengths), page, device=device)
    used = starts < torch.tensor(lengths, device=device)[:, None]
    generator = torch.Generator(device).manual_seed(0)
    pages = count_pages(lengths, page)
    order = torch.randperm(pages, dtype=torch.int32, device=device, generator=generator)
    return torch.full_like(used, -1, dtype=torch.int32).masked_scatter_(used, order)


def table_with_prefixes(case: Case, lengths: Sequence[int], device: torch.device) -> Tensor:
    """A shuffled table whose rows start with the full pages of their prefix."""
    shared = case.prefix // case.page
    if shared == 0:
        return shuffled_table(lengths, case.page, device)
    count = min(case.prefixes, case.batch)
    own = [length - shared * case.page for length in lengths]
    rows = shuffled_table(own + [shared * case.page] * count, case.page, device)
    prefixes = case.batch + torch.arange(case.batch, device=device) * count // case.batch
    return torch.cat([rows[prefixes, :shared], rows[: case.batch, : -(-max(own) // case.page)]], 1)


def slots_of(positions: Tensor, pages: Tensor, page: int) -> Tensor:
    """The slots of some positions of a request, from its row of the block table."""
    return pages[positions // page] * page + positions % page


def random_slots(case: Case, lengths: Sequence[int], table: Tensor) -> Tensor:
    """[batch, q_len, top_k]: each token's own distinct keys among its request's, then -1."""
    generator = torch.Generator(table.device).manual_seed(0)
    indices = table.new_full((case.batch, case.q_len, case.top_k), -1)
    for length, pages, slots in zip(lengths, table, indices, strict=True):
        draws = torch.rand(case.q_len, length, device=table.device, generator=generator)
        keys = draws.topk(min(case.top_k, length)).indices
        slots[:, : keys.shape[1]] = slots_of(keys, pages, case.page)
    return indices


def unlisted(slots: Tensor, lists: Tensor) -> Tensor:
    """[lists, slots]: whether each list leaves each slot out."""
    return torch.stack([~torch.isin(slots, listed) for listed in lists])
