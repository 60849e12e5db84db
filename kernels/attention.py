"""Attention over packed sequences, with dropout and an optional sliding window, that never stores the scores.

The forward pass keeps a running softmax and saves each row's log-sum-exp. The backward pass recomputes the
probabilities and uses no atomic additions, so it is deterministic. A program loops over every `group_count`-th block of
one head of one sequence. Any `group_count` therefore gives the same bits, and a CUDA graph replays for any lengths.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from minibert.kernels.launch import LAUNCH_OPTIONS, ceil_div
from minibert.kernels.random import dropout_keep_mask, hash32

LOG2_E = tl.constexpr(1.4426950408889634)
MAX_HEAD_DIM = 128
MIN_PARALLEL_ROWS = 65536


class Tile(NamedTuple):
    BLOCK_M: int  # queries
    BLOCK_N: int  # keys
    num_warps: int
    num_stages: int


class Tiles(NamedTuple):
    forward: Tile
    dq: Tile
    dkdv: Tile


TILES = Tiles(Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(32, 64, 4, 3))
WIDE_HEAD_TILES = Tiles(Tile(64, 64, 8, 2), Tile(64, 32, 8, 2), Tile(32, 64, 8, 2))


@triton.jit
def locate_program(
    cu_seqlens: tl.tensor, group_count: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's group and head, and the start and length of its sequence."""
    sequence = tl.program_id(0) // (group_count * HEADS)
    start = tl.load(cu_seqlens + sequence)
    length = tl.load(cu_seqlens + sequence + 1) - start
    return tl.program_id(0) % group_count, tl.program_id(0) // group_count % HEADS, start, length


@triton.jit
def get_visible_range(
    block_start: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr, WINDOW: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the range of positions within `WINDOW` of a block. Tiles outside it are skipped."""
    range_start = 0
    range_end = length
    if WINDOW is not None:
        range_start = tl.maximum(block_start - WINDOW, 0)
        range_end = tl.minimum(block_start + BLOCK + WINDOW, length)
    return range_start, range_end


@triton.jit
def mask_scores(
    scores: tl.tensor, queries: tl.tensor, keys: tl.tensor, length: tl.tensor, WINDOW: tl.constexpr
) -> tl.tensor:
    is_visible = keys < length
    if WINDOW is not None:
        is_visible = is_visible & (keys >= queries - WINDOW) & (keys <= queries + WINDOW)
    return tl.where(is_visible, scores, float("-inf"))


@triton.jit
def load_tile(
    base: tl.tensor, rows: tl.tensor, length: tl.tensor, STRIDE: tl.constexpr, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    """Load `rows` of one head, with zeros past `length` and past `HEAD_DIM`."""
    dims = tl.arange(0, 16 if HEAD_DIM <= 16 else 32 if HEAD_DIM <= 32 else 64 if HEAD_DIM <= 64 else 128)[None, :]
    return tl.load(base + rows[:, None] * STRIDE + dims, (rows[:, None] < length) & (dims < HEAD_DIM), 0.0)


@triton.jit
def store_tile(
    base: tl.tensor, tile: tl.tensor, rows: tl.tensor, length: tl.tensor, STRIDE: tl.constexpr, HEAD_DIM: tl.constexpr
) -> None:
    dims = tl.arange(0, tile.shape[1])[None, :]
    mask = (rows[:, None] < length) & (dims < HEAD_DIM)
    tl.store(base + rows[:, None] * STRIDE + dims, tile.to(base.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["group_count"])
def attention_fwd_kernel(
    qkv: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    cu_seqlens: tl.tensor,
    seed: tl.tensor,
    dropout_p: tl.tensor,
    group_count: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`seed` is None without dropout. `lse` is in base 2, and ordered by sequence, head and position."""
    H: tl.constexpr = HEADS * HEAD_DIM
    SCALE: tl.constexpr = HEAD_DIM**-0.5 * LOG2_E
    group, head, start, length = locate_program(cu_seqlens, group_count, HEADS)
    qkv += start.to(tl.int64) * (3 * H) + head * HEAD_DIM
    out += start.to(tl.int64) * H + head * HEAD_DIM
    first_row = start * HEADS + head * length
    for query_start in range(group * BLOCK_M, length, group_count * BLOCK_M):
        queries = query_start + tl.arange(0, BLOCK_M)
        q = load_tile(qkv, queries, length, 3 * H, HEAD_DIM)
        if seed is not None:
            query_hash = hash32(tl.load(seed), first_row + queries)[:, None]
            key_seed = tl.load(seed + 1)
        row_max = tl.full([BLOCK_M], -1e30, tl.float32)  # finite, since a window can hide a whole tile from a row
        row_sum = tl.full([BLOCK_M], 1.0, tl.float32)  # the first visible key rescales this to 0
        acc = tl.zeros(q.shape, tl.float32)
        range_start, range_end = get_visible_range(query_start, length, BLOCK_M, WINDOW)
        for key_start in range(range_start, range_end, BLOCK_N):
            keys = key_start + tl.arange(0, BLOCK_N)
            k = load_tile(qkv + H, keys, length, 3 * H, HEAD_DIM)
            v = load_tile(qkv + 2 * H, keys, length, 3 * H, HEAD_DIM)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            scores = mask_scores(scores, queries[:, None], keys[None, :], length, WINDOW)
            new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
            probs = tl.exp2(scores * SCALE - new_max[:, None])
            rescale = tl.exp2(row_max - new_max)
            row_sum = row_sum * rescale + tl.sum(probs, 1)
            row_max = new_max
            if seed is not None:
                probs = tl.where(dropout_keep_mask(query_hash, hash32(key_seed, keys)[None, :], dropout_p), probs, 0.0)
            acc = tl.dot(probs.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
        store_tile(out, acc * (1 / (row_sum * (1 - dropout_p)))[:, None], queries, length, H, HEAD_DIM)
        tl.store(lse + first_row + queries, row_max + tl.log2(row_sum), queries < length)


@triton.jit(do_not_specialize=["group_count"])
def attention_bwd_dq_kernel(
    qkv: tl.tensor,
    out: tl.tensor,
    d_out: tl.tensor,
    d_qkv: tl.tensor,
    lse: tl.tensor,
    deltas: tl.tensor,
    cu_seqlens: tl.tensor,
    seed: tl.tensor,
    dropout_p: tl.tensor,
    group_count: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Write the queries' gradient, and `deltas` for `attention_bwd_dkdv_kernel`.

    A row's delta is its sum of `out * d_out`, times `1 - dropout_p`: dropout's scale is applied after the loop.
    """
    H: tl.constexpr = HEADS * HEAD_DIM
    SCALE: tl.constexpr = HEAD_DIM**-0.5 * LOG2_E
    group, head, start, length = locate_program(cu_seqlens, group_count, HEADS)
    qkv_offset = start.to(tl.int64) * (3 * H) + head * HEAD_DIM
    out_offset = start.to(tl.int64) * H + head * HEAD_DIM
    first_row = start * HEADS + head * length
    keep_scale = 1 / (1 - dropout_p)
    for query_start in range(group * BLOCK_M, length, group_count * BLOCK_M):
        queries = query_start + tl.arange(0, BLOCK_M)
        q = load_tile(qkv + qkv_offset, queries, length, 3 * H, HEAD_DIM)
        d_o = load_tile(d_out + out_offset, queries, length, H, HEAD_DIM)
        o = load_tile(out + out_offset, queries, length, H, HEAD_DIM)
        row_lse = tl.load(lse + first_row + queries, queries < length, 0.0)
        delta = tl.sum(d_o.to(tl.float32) * o.to(tl.float32), 1) * (1 - dropout_p)
        tl.store(deltas + first_row + queries, delta, queries < length)
        if seed is not None:
            query_hash = hash32(tl.load(seed), first_row + queries)[:, None]
            key_seed = tl.load(seed + 1)
        d_q = tl.zeros(q.shape, tl.float32)
        range_start, range_end = get_visible_range(query_start, length, BLOCK_M, WINDOW)
        for key_start in range(range_start, range_end, BLOCK_N):
            keys = key_start + tl.arange(0, BLOCK_N)
            k = load_tile(qkv + qkv_offset + H, keys, length, 3 * H, HEAD_DIM)
            v = load_tile(qkv + qkv_offset + 2 * H, keys, length, 3 * H, HEAD_DIM)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            scores = mask_scores(scores, queries[:, None], keys[None, :], length, WINDOW)
            probs = tl.exp2(scores * SCALE - row_lse[:, None])
            d_probs = tl.dot(d_o, tl.trans(v), input_precision="ieee")
            if seed is not None:
                keep = dropout_keep_mask(query_hash, hash32(key_seed, keys)[None, :], dropout_p)
                d_probs = tl.where(keep, d_probs, 0.0)
            d_q = tl.dot((probs * (d_probs - delta[:, None])).to(k.dtype), k, d_q, input_precision="ieee")
        store_tile(d_qkv + qkv_offset, d_q * (keep_scale * HEAD_DIM**-0.5), queries, length, 3 * H, HEAD_DIM)


@triton.jit(do_not_specialize=["group_count"])
def attention_bwd_dkdv_kernel(
    qkv: tl.tensor,
    d_out: tl.tensor,
    d_qkv: tl.tensor,
    lse: tl.tensor,
    deltas: tl.tensor,
    cu_seqlens: tl.tensor,
    seed: tl.tensor,
    dropout_p: tl.tensor,
    group_count: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Write the keys' and values' gradients. Tiles of scores are transposed here: [keys, queries]."""
    H: tl.constexpr = HEADS * HEAD_DIM
    SCALE: tl.constexpr = HEAD_DIM**-0.5 * LOG2_E
    group, head, start, length = locate_program(cu_seqlens, group_count, HEADS)
    qkv_offset = start.to(tl.int64) * (3 * H) + head * HEAD_DIM
    out_offset = start.to(tl.int64) * H + head * HEAD_DIM
    first_row = start * HEADS + head * length
    keep_scale = 1 / (1 - dropout_p)
    for key_start in range(group * BLOCK_N, length, group_count * BLOCK_N):
        keys = key_start + tl.arange(0, BLOCK_N)
        k = load_tile(qkv + qkv_offset + H, keys, length, 3 * H, HEAD_DIM)
        v = load_tile(qkv + qkv_offset + 2 * H, keys, length, 3 * H, HEAD_DIM)
        if seed is not None:
            key_hash = hash32(tl.load(seed + 1), keys)[:, None]
            query_seed = tl.load(seed)
        d_k = tl.zeros(k.shape, tl.float32)
        d_v = tl.zeros(k.shape, tl.float32)
        range_start, range_end = get_visible_range(key_start, length, BLOCK_N, WINDOW)
        for query_start in range(range_start, range_end, BLOCK_M):
            queries = query_start + tl.arange(0, BLOCK_M)
            q = load_tile(qkv + qkv_offset, queries, length, 3 * H, HEAD_DIM)
            d_o = load_tile(d_out + out_offset, queries, length, H, HEAD_DIM)
            row_lse = tl.load(lse + first_row + queries, queries < length, float("inf"))  # inf: probability 0
            delta = tl.load(deltas + first_row + queries, queries < length, 0.0)
            scores = tl.dot(k, tl.trans(q), input_precision="ieee")
            if WINDOW is not None:  # keys past the end reach only rows that are not stored
                scores = mask_scores(scores, queries[None, :], keys[:, None], length, WINDOW)
            probs = tl.exp2(scores * SCALE - row_lse[None, :])
            d_probs = tl.dot(v, tl.trans(d_o), input_precision="ieee")
            kept_probs = probs
            if seed is not None:
                keep = dropout_keep_mask(hash32(query_seed, first_row + queries)[None, :], key_hash, dropout_p)
                kept_probs = tl.where(keep, probs, 0.0)
                d_probs = tl.where(keep, d_probs, 0.0)
            d_v = tl.dot(kept_probs.to(q.dtype), d_o, d_v, input_precision="ieee")
            d_scores = (probs * (d_probs - delta[None, :])).to(q.dtype)
            d_k = tl.dot(d_scores, q, d_k, input_precision="ieee")
        store_tile(d_qkv + qkv_offset + H, d_k * (keep_scale * HEAD_DIM**-0.5), keys, length, 3 * H, HEAD_DIM)
        store_tile(d_qkv + qkv_offset + 2 * H, d_v * keep_scale, keys, length, 3 * H, HEAD_DIM)


def select_tiles(qkv: Tensor) -> Tiles:
    """The choice may depend on tensor shapes only: a graph's replay and an eager call must do the same arithmetic."""
    return TILES if qkv.shape[-1] <= 64 else WIDE_HEAD_TILES


class AttentionArguments(NamedTuple):
    cu_seqlens: Tensor
    max_seqlen: int
    dropout_p: float
    seed: Tensor | None
    window: int | None


def launch_kernel(
    kernel: Any, tensors: tuple[Tensor, ...], arguments: AttentionArguments, tile: Tile, block: int
) -> None:
    """Launch `kernel` on `tensors`, which start with `qkv`. Programs split a sequence by `block` rows."""
    cu_seqlens, max_seqlen, dropout_p, seed, window = arguments
    token_count, _, heads, head_dim = tensors[0].shape
    sequence_count = len(cu_seqlens) - 1
    # Once the GPU is full, programs beyond the mean length would mostly exit at once.
    # No program takes more than four blocks.
    is_full = sequence_count * heads * max_seqlen > MIN_PARALLEL_ROWS
    covered_length = max(token_count // sequence_count, max_seqlen // 4) if is_full else max_seqlen
    group_count = ceil_div(max(covered_length, 1), block)
    grid = (sequence_count * heads * group_count,)
    kernel[grid](
        *tensors, cu_seqlens, seed, dropout_p, group_count, heads, head_dim, window, **tile._asdict(), **LAUNCH_OPTIONS
    )


def attention_forward(qkv: Tensor, arguments: AttentionArguments) -> tuple[Tensor, Tensor]:
    """Return the output [T, heads * d] and the log-sum-exp [T * heads]."""
    token_count, _, heads, head_dim = qkv.shape
    out = qkv.new_empty(token_count, heads * head_dim)
    lse = qkv.new_empty(token_count * heads, dtype=torch.float32)
    tile = select_tiles(qkv).forward
    launch_kernel(attention_fwd_kernel, (qkv, out, lse), arguments, tile, tile.BLOCK_M)
    return out, lse


def attention_backward(d_out: Tensor, qkv: Tensor, out: Tensor, lse: Tensor, arguments: AttentionArguments) -> Tensor:
    """Return the gradient of `qkv`."""
    tiles = select_tiles(qkv)
    d_qkv = torch.empty_like(qkv)
    tensors = d_out, d_qkv, lse, torch.empty_like(lse)
    launch_kernel(attention_bwd_dq_kernel, (qkv, out, *tensors), arguments, tiles.dq, tiles.dq.BLOCK_M)
    launch_kernel(attention_bwd_dkdv_kernel, (qkv, *tensors), arguments, tiles.dkdv, tiles.dkdv.BLOCK_N)
    return d_qkv


class AttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, arguments: AttentionArguments) -> Tensor:
        out, lse = attention_forward(qkv, arguments)
        ctx.save_for_backward(qkv, out, lse)
        ctx.arguments = arguments
        return out

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor, None]:
        qkv, out, lse = ctx.saved_tensors
        return attention_backward(output_gradients[0].contiguous(), qkv, out, lse, ctx.arguments), None


def attention(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    seed: Tensor | None = None,
    window: int | None = None,
) -> Tensor:
    """Map `qkv` [T, 3, heads, d] to [T, heads * d], for d up to `MAX_HEAD_DIM`.

    A token attends to the tokens of its sequence that are at most `window` positions away. `cu_seqlens` is int32 [n +
    1]. `max_seqlen` only balances the load. Dropout needs `seed`: int32 [2].
    """
    arguments = AttentionArguments(cu_seqlens, max_seqlen, float(dropout_p), seed if dropout_p else None, window)
    if not torch.is_grad_enabled():
        return attention_forward(qkv.contiguous(), arguments)[0]
    return AttentionFunction.apply(qkv.contiguous(), arguments)
