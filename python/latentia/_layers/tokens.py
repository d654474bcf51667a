"""Where a step's tokens belong, worked out on the device.

No length is trusted to index with: a bad one gives slot -1 here, and decode reports it.
"""

import torch
from torch import Tensor

_MAX_TREE_TOKENS = 64


def locate_tokens(q_indptr: Tensor, kv_lens: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each token's request, and its place among that request's keys, which is -1 for padding."""
    batch, ends = len(kv_lens), q_indptr[1:]
    rows = torch.arange(tokens, dtype=torch.int32, device=ends.device)
    if batch == 0:
        return torch.zeros_like(rows), torch.full_like(rows, -1)
    owners = torch.searchsorted(ends, rows, right=True)
    requests = owners.clamp(max=batch - 1)
    return requests, (rows + (kv_lens - ends)[requests]).masked_fill_(owners == batch, -1)


def count_skipped(q_indptr: Tensor, requests: Tensor, tree_mask: Tensor) -> Tensor:
    """For each token, how many of its request's earlier new tokens lie on other branches."""
    if len(q_indptr) == 1:
        return torch.zeros_like(tree_mask)
    begins, ends = q_indptr[requests], q_indptr[requests + 1]
    rows = torch.arange(len(tree_mask), device=tree_mask.device)
    places = (rows - begins).masked_fill_(ends - begins > _MAX_TREE_TOKENS, 0)
    bits = torch.arange(_MAX_TREE_TOKENS, device=tree_mask.device)
    return (~tree_mask[:, None] >> bits & (bits < places[:, None])).sum(1)


def find_slots(
    block_table: Tensor, page_size: int, requests: Tensor, keys: Tensor, out: Tensor
) -> Tensor:
    """The int64 cache slot of key `keys[i]` of request `requests[i]`."""
    if block_table.numel() == 0:
        return out.fill_(-1)
    inside = keys.clamp(0, block_table.shape[1] * page_size - 1)
    pages = block_table[requests, inside // page_size].long()
    torch.add(inside % page_size, pages, alpha=page_size, out=out)
    return out.masked_fill_(keys != inside, -1)
