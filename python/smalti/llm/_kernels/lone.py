"""The kernels of a step with one token, on a GPU. Each has a product at its heart, and does the
small work before and after that itself: a kernel of its own would leave the memory idle.

Every block normalises the token for itself. So the residual stream moves to a new tensor, which the
first block writes.
"""

from typing import Any, NamedTuple

import smalti.language as T
from smalti._block_product import PIECE, BlockProduct
from smalti.llm._architecture import Activation
from smalti.llm._kernels import FIELDS, PAGE, SLOT, threads_for
from smalti.llm._kernels.attention import Heads, Turning
from smalti.llm._kernels.rows import NormKind, activated, add_to_stream, as_row, normalise


@T.macro
def _normalised(kind, block, Residual, Addend, AddendBias, AddendWeight, Weight, Stream):
    T.annotate_constant(AddendBias, AddendWeight, Weight)
    weight = as_row(Weight)
    x = add_to_stream(kind, 0, Residual, Addend, AddendBias, AddendWeight)
    if block == 0:
        T.copy(x, Stream)
    normalise(kind, x, weight)
    return x


def _turns_of(product: BlockProduct, block: Any) -> Any:
    return T.serial(block, product.turns, product.blocks)


class Gating(NamedTuple):
    """The weight's rows are `inner` gates and then as many others, for each of any `experts`."""

    activation: Activation
    inner: int
    has_bias: bool
    experts: int = 0
    chosen: int = 1


def project(
    on_gpu: bool, product: BlockProduct, norm: NormKind | None, shape: tuple[int, int], dtype: str
) -> Any:
    """Without a `norm`, the addend is what is multiplied."""
    rows, width = shape
    vector, token = T.Tensor(width, T.float32), T.Tensor((1, width), T.float32)

    @T.prim_func
    def project(
        Residual: token,
        Addend: T.Tensor((1, width), dtype),
        AddendBias: vector,
        AddendWeight: vector,
        Weight: vector,
        W: product,
        Stream: token,
        Out: T.Tensor((1, rows), dtype),
    ):
        with T.Kernel(product.blocks, threads=product.threads) as b:
            T.annotate_plan({"early_launch": True})
            given = Residual, Addend, AddendBias, AddendWeight, Weight, Stream
            W.hold(_normalised(norm, b, *given) if norm else Addend)
            for turn in _turns_of(product, b):
                first = turn * product.pieces
                sums = W.multiply(*[first + piece for piece in range(product.pieces)])
                for piece, i in T.Parallel(product.pieces, PIECE):
                    Out[0, (first + piece) * PIECE + i] = sums[0, piece, i]

    return project


def project_and_turn(
    on_gpu: bool, product: BlockProduct, norm: NormKind, heads: Heads, turning: Turning, dtype: str
) -> Any:
    """As `rotate_and_store` after the product. A turn takes a piece from each half of a head."""
    pages, width = T.dynamic("pages"), norm.width
    kv, group, size = heads
    half, queries = size // 2, kv * group
    vector, token = T.Tensor(width, T.float32), T.Tensor((1, width), T.float32)

    @T.prim_func
    def project_and_turn(
        Residual: token,
        Addend: T.Tensor((1, width), dtype),
        AddendBias: vector,
        AddendWeight: vector,
        Weight: vector,
        W: product,
        Bias: T.Tensor((queries + 2 * kv) * size, T.float32),
        Tokens: T.Tensor((1, FIELDS), T.int32),
        Turns: T.Tensor((1, 2, turning.rotations * half), T.float32),
        Keys: T.Tensor((pages, kv, PAGE, size), dtype),
        Values: T.Tensor((pages, kv, PAGE, size), dtype),
        Stream: token,
        Queries: T.Tensor((1, queries, size), dtype),
    ):
        with T.Kernel(product.blocks, threads=product.threads) as b:
            T.annotate_plan({"early_launch": True})
            W.hold(_normalised(norm, b, Residual, Addend, AddendBias, AddendWeight, Weight, Stream))
            cos, sin, low, high = (T.alloc_fragment(PIECE, T.float32) for _ in range(4))
            for turn in _turns_of(product, b):
                head, start = turn // (half // PIECE), turn % (half // PIECE) * PIECE
                first, slot = head * size + start, Tokens[0, SLOT]
                for i in T.Parallel(PIECE):
                    cos[i] = Turns[0, 0, turning.own * half + start + i]
                    sin[i] = Turns[0, 1, turning.own * half + start + i]
                    low[i] = Bias[first + i] if turning.has_bias else 0
                    high[i] = Bias[first + half + i] if turning.has_bias else 0
                sums = W.multiply(first // PIECE, (first + half) // PIECE)
                for i in T.Parallel(PIECE):
                    x, y = sums[0, 0, i] + low[i], sums[0, 1, i] + high[i]
                    turned = x * cos[i] - y * sin[i], y * cos[i] + x * sin[i]
                    for side in T.unroll(2):
                        j = side * half + start + i
                        own = T.if_then_else(side == 0, *turned)
                        if head < queries:
                            Queries[0, head, j] = own
                        elif head < queries + kv:
                            Keys[slot // PAGE, head - queries, slot % PAGE, j] = own
                        else:
                            plain = T.if_then_else(side == 0, x, y)
                            Values[slot // PAGE, head - queries - kv, slot % PAGE, j] = plain

    return project_and_turn


def project_and_gate(
    on_gpu: bool,
    product: BlockProduct,
    norm: NormKind | None,
    width: int,
    gating: Gating,
    cores: int,
    dtype: str,
) -> Any:
    """As `activate` after the product, with a row of results for each chosen expert."""
    across = gating.inner // PIECE
    # With a block on every core, the experts' second product puts no two on one.
    blocks = min(cores, product.turns) if gating.experts else product.blocks
    vector, token = T.Tensor(width, T.float32), T.Tensor((1, width), T.float32)

    @T.prim_func
    def project_and_gate(
        Residual: token,
        Addend: T.Tensor((1, width), dtype),
        AddendBias: vector,
        AddendWeight: vector,
        Weight: vector,
        W: product,
        Bias: T.Tensor((gating.experts or 1, 2, gating.inner), T.float32),
        Choices: T.Tensor((1, gating.chosen), T.int32),
        Stream: token,
        Out: T.Tensor((gating.chosen, gating.inner), dtype),
    ):
        with T.Kernel(blocks, threads=product.threads) as b:
            T.annotate_plan({"early_launch": True})
            if gating.experts:
                T.pdl_trigger()  # So the choices are settled when the next kernel starts.
            given = Residual, Addend, AddendBias, AddendWeight, Weight, Stream
            W.hold(_normalised(norm, b, *given) if norm else Addend)
            gate, up = (T.alloc_fragment(PIECE, T.float32) for _ in range(2))
            for turn in T.serial(b, product.turns, blocks):
                row, piece = turn // across, turn % across
                expert = Choices[0, row] if gating.experts else 0
                for i in T.Parallel(PIECE):
                    gate[i] = Bias[expert, 0, piece * PIECE + i] if gating.has_bias else 0
                    up[i] = Bias[expert, 1, piece * PIECE + i] if gating.has_bias else 0
                pieces = [(expert, n) if gating.experts else n for n in (piece, across + piece)]
                sums = W.multiply(*pieces)
                for i in T.Parallel(PIECE):
                    Out[row, piece * PIECE + i] = activated(
                        gating.activation, sums[0, 0, i] + gate[i], sums[0, 1, i] + up[i]
                    )

    return project_and_gate


def project_and_combine(
    on_gpu: bool, product: BlockProduct, shape: tuple[int, int, int], has_bias: bool, dtype: str
) -> Any:
    """Multiplies each chosen expert's row by its weight, and adds them up by their shares."""
    experts, width, inner = shape
    chosen = product.pieces

    @T.prim_func
    def project_and_combine(
        Rows: T.Tensor((chosen, inner), dtype),
        W: product,
        Bias: T.Tensor((experts, width), T.float32),
        Choices: T.Tensor((1, chosen), T.int32),
        Shares: T.Tensor((1, chosen), T.float32),
        Out: T.Tensor((1, width), dtype),
    ):
        with T.Kernel(product.blocks, threads=product.threads) as b:
            T.annotate_plan({"early_launch": True})
            T.annotate_constant(Choices, Shares)
            owners = [Choices[0, c] for c in range(chosen)]
            shares = [Shares[0, c] for c in range(chosen)]
            W.hold(Rows)
            for piece in _turns_of(product, b):
                sums = W.multiply(*[(expert, piece) for expert in owners])
                for i in T.Parallel(PIECE):
                    j = piece * PIECE + i
                    Out[0, j] = sum(
                        shares[c] * (sums[c, c, i] + (Bias[owners[c], j] if has_bias else 0))
                        for c in range(chosen)
                    )

    return project_and_combine


def score_experts(on_gpu: bool, norm: NormKind, experts: int, dtype: str) -> Any:
    """Gives the router's logits, and the token as the experts take it."""
    width = norm.width
    vector, token = T.Tensor(width, T.float32), T.Tensor((1, width), T.float32)

    @T.prim_func
    def score_experts(
        Residual: token,
        Addend: T.Tensor((1, width), dtype),
        AddendBias: vector,
        AddendWeight: vector,
        Weight: vector,
        Router: T.Tensor((experts, width), dtype),
        Stream: token,
        Out: T.Tensor((1, width), dtype),
        Logits: T.Tensor((1, experts), T.float32),
    ):
        with T.Kernel(experts, threads=min(threads_for(width), 256)) as b:
            T.annotate_plan({"early_launch": True})
            T.annotate_constant(Router)
            terms = T.alloc_fragment((1, width), T.float32)
            total = T.alloc_fragment(1, T.float32)
            T.copy(Router[b, 0], terms)
            x = _normalised(norm, b, Residual, Addend, AddendBias, AddendWeight, Weight, Stream)
            if b == 0:
                T.copy(x, Out)
            for j in T.Parallel(width):
                terms[0, j] *= T.float32(T.cast(x[0, j], dtype))
            T.reduce_sum(terms, total)
            for _ in T.Parallel(1):
                Logits[0, b] = total[0]

    return score_experts
