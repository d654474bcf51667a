"""Attention in float64 with plain PyTorch, on the inputs' own device. It shares no code with the
library."""

import itertools
import math

import torch

from .formats import real_values, to_rows

# Of a request: ‖out - exact‖ / ‖exact‖.
PROMISED_ERROR = 0.005
# Ordinary inputs are held to what their dtype allows.
RELATIVE_ERROR = {torch.bfloat16: PROMISED_ERROR, torch.float16: 0.001, torch.float32: 0.0001}
# One row has fewer values to average over, but must not hide behind the request's others.
ROW_ALLOWANCE = 4
LSE_TOLERANCE = {"atol": 0.002, "rtol": 0.0001}
# With FP8 products, for logits with a standard deviation of up to 3.5 and 16 rows or more.
FP8_PRODUCTS_ERROR, FP8_PRODUCTS_LSE_TOLERANCE = 0.125, {"atol": 0.5, "rtol": 0}
# The same for queries that are e4m3 values, at any number of rows.
FP8_WEIGHTS_ERROR = 0.04
SCORES_AT_ONCE = 2**26
MAX_TREE_TOKENS = 64


def empty_result(tokens, heads, width, device):
    out = torch.zeros(tokens, heads, width, dtype=torch.float64, device=device)
    return out, torch.full((tokens, heads), -math.inf, dtype=torch.float64, device=device)


def softmax(scores):
    """Zero in a row that sees no key."""
    return scores.softmax(-1).masked_fill_(scores == -math.inf, 0)


def attend(q, k, v, scale, causal, out, lse, tree=None):
    """One request. k and v are [S, H, D], or [S, D] if the heads share them."""
    queries, heads, keys = q.shape[0], q.shape[1], k.shape[0]
    if queries <= 0 or keys == 0:
        return
    q, k, v = q.double(), k.double(), v.double()
    stored = "shd" if k.dim() == 3 else "sd"
    first_with_keys = max(queries - keys, 0) if causal else 0
    step = max(SCORES_AT_ONCE // (heads * keys), 1)
    for start in range(first_with_keys, queries, step):
        rows = slice(start, start + step)
        scores = torch.einsum(f"thd,{stored}->hts", q[rows], k) * scale
        if causal and queries > 1:
            hidden = torch.ones(scores.shape[1:], dtype=torch.bool, device=q.device)
            scores.masked_fill_(hidden.triu(keys - queries + start + 1), -math.inf)
        if tree is not None and queries <= MAX_TREE_TOKENS:
            new = torch.arange(first_with_keys, queries, device=q.device)
            scores[..., -len(new) :].masked_fill_(tree[rows, None] >> new & 1 == 0, -math.inf)
        lse[rows] = scores.logsumexp(-1).T
        out[rows] = torch.einsum(f"hts,{stored}->thd", softmax(scores), v)


def row_ranges(indptr):
    return [slice(begin, end) for begin, end in itertools.pairwise(indptr.tolist())]


def decode(
    config, q_latent, q_rope, cache, q_indptr, kv_lens, block_table, causal, scale, tree_mask
):
    out, lse = empty_result(*q_latent.shape, q_latent.device)
    q = torch.cat([q_latent, q_rope], -1)
    for rows, length, pages in zip(
        row_ranges(q_indptr), kv_lens.tolist(), block_table, strict=True
    ):
        if length > 0:
            keys = to_rows(config, cache[pages[: -(-length // config.page_size)]]).flatten(0, 1)[
                :length
            ]
            keys = real_values(config, keys, scale)
            values = keys[:, : config.latent_dim]
            tree = None if tree_mask is None else tree_mask[rows]
            attend(q[rows], keys, values, config.softmax_scale, causal, out[rows], lse[rows], tree)
    return out, lse


def listed_keys(config, stored, indices, lengths, scale):
    """The keys [T, top_k, row] of one list, and which of them are skipped."""
    pages, page_size, _ = stored.shape
    skipped = (indices < 0) | (indices >= pages * page_size)
    if lengths is not None:
        skipped |= torch.arange(indices.shape[1], device=indices.device) >= lengths[:, None]
    slots = indices.masked_fill(skipped, 0)
    keys = real_values(config, stored[slots // page_size, slots % page_size], scale)
    return keys.masked_fill_(skipped[..., None], 0), skipped


def sparse(config, q_latent, q_rope, cache, indices, scale, lengths=None, sinks=None, extra=None):
    """The output, the LSE and the largest logit."""
    q = torch.cat([q_latent, q_rope], -1)
    width = q.shape[-1] if config.rope_in_value else config.latent_dim
    out, lse = empty_result(*q.shape[:2], width, q.device)
    largest = lse.clone()
    lists = [(cache, indices, lengths), *([extra] if extra else [])]
    lists = [(to_rows(config, c), i, n) for c, i, n in lists if len(c) and i.numel()]
    if not lists:
        return out, lse, largest
    step = max(SCORES_AT_ONCE // (sum(i.shape[1] for _, i, _ in lists) * q.shape[-1]), 1)
    for start in range(0, len(q), step):
        rows = slice(start, start + step)
        parts = [
            listed_keys(config, c, i[rows], None if n is None else n[rows], scale)
            for c, i, n in lists
        ]
        keys, skipped = (torch.cat(part, 1) for part in zip(*parts, strict=True))
        scores = q[rows].double() @ keys.mT * config.softmax_scale
        scores.masked_fill_(skipped[:, None], -math.inf)
        out[rows] = softmax(scores) @ keys[..., :width]
        lse[rows], largest[rows] = scores.logsumexp(-1), scores.amax(-1)
    if sinks is not None:
        out *= (lse - sinks).sigmoid().masked_fill_(lse == -math.inf, 0)[..., None]
    return out, lse, largest


def prefill(config, q, k_nope, k_rope, v, q_indptr, kv_indptr, causal):
    out, lse = empty_result(q.shape[0], config.heads, config.value_dim, q.device)
    k = torch.cat([k_nope, k_rope[:, None].expand(-1, config.heads, -1)], -1)
    for rows, keys in zip(row_ranges(q_indptr), row_ranges(kv_indptr), strict=True):
        attend(q[rows], k[keys], v[keys], config.softmax_scale, causal, out[rows], lse[rows])
    return out, lse


def fp8_scores_tolerance(logit_deviation):
    """Of an LSE, for e4m3 queries. FP8 tensor cores add a score's terms in less than float32."""
    return {"atol": 0.002 + 0.008 * logit_deviation, "rtol": 0.005}


def assert_right(got, exact, q_indptr, unspecified=(), limit=None, lse_tolerance=LSE_TOLERANCE):
    """Rows without keys must be exactly (0, -inf). `unspecified` rows need only be written."""
    (out, lse), (exact_out, exact_lse) = got, exact
    assert (out.shape, lse.shape) == (exact_out.shape, exact_lse.shape)
    limit = limit or RELATIVE_ERROR[out.dtype]
    wide = out.double()
    errors, norms, lse, exact_lse = torch.stack(
        [(wide - exact_out).square().sum(-1), exact_out.square().sum(-1), lse.double(), exact_lse]
    ).cpu()

    def require_none(wrong, problem):
        places = wrong.nonzero().tolist()
        assert not places, (
            f"{len(places)} of {wrong.numel()} rows {problem}; (token, head): {places[:8]}; the"
            f" first has LSE {lse[tuple(places[0])]:.5f} for {exact_lse[tuple(places[0])]:.5f} and"
            f" relative error {(errors / norms).sqrt()[tuple(places[0])]:.5f}"
        )

    require_none(errors.isnan() | lse.isnan(), "hold NaN")
    errors[list(unspecified)] = 0
    lse[list(unspecified)] = exact_lse[list(unspecified)]
    close = lse.isclose(exact_lse, **lse_tolerance)
    require_none(~torch.where(exact_lse.isinf(), lse == exact_lse, close), "have a wrong LSE")
    require_none(errors > (ROW_ALLOWANCE * limit) ** 2 * norms, "have a wrong output")
    errors, norms = errors.sum(-1).tolist(), norms.sum(-1).tolist()
    for request, rows in enumerate(row_ranges(q_indptr)):
        error, norm = math.sqrt(sum(errors[rows])), math.sqrt(sum(norms[rows]))
        assert error <= limit * norm, f"request {request} has relative error {error / norm:.5f}"
