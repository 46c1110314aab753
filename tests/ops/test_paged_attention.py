"""Attention over a paged cache, against each sequence's own in float64."""

import itertools

import pytest
import torch

import smalti
from attention_oracle import attend
from operator_bench import Bench, assert_close
from smalti import ops


def check(bench: Bench, sequences, page, heads=(6, 2), sizes=(32, 32), dtype="float16", **options):
    """A sequence is its numbers of queries and of keys. Slots that hold no key hold NaN."""
    starts = [0, *itertools.accumulate(queries for queries, _ in sequences)]
    q = bench.random(starts[-1] + 2, heads[0], sizes[0], dtype=dtype)  # Two tokens only pad.
    width = max(-(-keys // page) for _, keys in sequences) + 1
    pages = torch.randperm(len(sequences) * width, generator=bench.generator).view(-1, width)
    caches = [
        q.new_full((pages.numel(), heads[1], page, size), torch.nan).transpose(1, 2)
        for size in sizes
    ]
    sinks, is_constant = options.pop("sinks", None), options.pop("constant_tables", False)
    wanted = torch.zeros(len(q), heads[0], sizes[1], dtype=torch.float64)
    logs = torch.full(wanted.shape[:2], -torch.inf, dtype=torch.float64)
    logs[:] = logs if sinks is None else sinks.cpu()
    for (count, keys), start, own in zip(sequences, starts, pages, strict=False):
        k, v = (bench.random(keys, heads[1], size, dtype=dtype) for size in sizes)
        for cache, values in zip(caches, (k, v), strict=True):
            cache[own[torch.arange(keys) // page], torch.arange(keys) % page] = values
        own[-(-keys // page) :] = -1
        if (left := options.get("window", [-1])[0]) >= 0:
            own[: max(keys - count - left, 0) // page] = pages.max() + 5  # Given back already.
        exact = [t.cpu().double().transpose(0, 1) for t in (q[start : start + count], k, v)]
        results = attend(
            *exact,
            sinks=None if sinks is None else sinks.cpu().double(),
            **{"causal": True, **options},
        )
        for whole, part in zip((wanted, logs), results, strict=True):
            whole[start : start + count] = part.transpose(0, 1)
    lengths = [keys for _, keys in sequences]
    out, lse = ops.paged_attention(
        q,
        *caches,
        pages,
        starts,
        lengths,
        sinks=sinks,
        return_lse=True,
        constant_tables=is_constant,
        **options,
    )
    assert_close(out, wanted.numpy())
    torch.testing.assert_close(lse.cpu().double(), logs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("page", [1, 16, 256])
def test_prompts_and_single_tokens_share_a_call(bench: Bench, page: int) -> None:
    check(bench, [(50, 150), (0, 9), (1, 1), (3, 129), (2, 0), (7, 4)], page)


@pytest.mark.parametrize("page", [5, 48, 64])
def test_decoding_shares_long_sequences_among_blocks(bench: Bench, page: int) -> None:
    check(bench, [(1, 600), (1, 3), (1, 64)], page, heads=(3, 1), constant_tables=page > 50)


@pytest.mark.parametrize(
    "sequences", [[(1, 200), (1, 30)], [(40, 230), (2, 81)]], ids=["decoding", "prompts"]
)
def test_the_options_are_those_of_attention(bench: Bench, sequences) -> None:
    options = {"scale": 0.3, "softcap": 2.0, "window": (45, 0)}
    check(bench, sequences, 16, sinks=bench.random(6, dtype="float32"), **options)


@pytest.mark.parametrize("window", [(-1, -1), (9, 4)], ids=str)
def test_queries_may_see_later_keys(bench: Bench, window) -> None:
    check(bench, [(20, 37), (1, 70)], 32, causal=False, window=window)


@pytest.mark.parametrize(
    ("heads", "sizes", "dtype"),
    [((140, 1), (72, 40), "bfloat16"), ((2, 2), (300, 260), "float32")],
    ids=str,
)
def test_heads_may_have_any_number_and_size(bench: Bench, heads, sizes, dtype) -> None:
    check(bench, [(2, 21)], 16, heads, sizes, dtype)


def test_long_prompts(bench: Bench) -> None:
    if not bench.is_native:
        pytest.skip("too large to emulate")
    check(bench, [(700, 1500), (1, 3000), (300, 300)], 16, (8, 2), (128, 128), "bfloat16")


def test_tables_that_do_not_fit_are_named_on_every_call(cpu: Bench) -> None:
    q, cache = cpu.random(3, 2, 8), cpu.random(4, 16, 1, 8)
    good = {"page_table": [[0, 1], [2, -1]], "query_starts": [0, 1, 3], "lengths": [20, 5]}
    ops.paged_attention(q, cache, cache, **good)
    for changes, message in [
        ({"page_table": [[0, 4], [2, 3]]}, r"page_table\[0, 1\] is 4, which is no page"),
        ({"lengths": [20, 17]}, r"page_table\[1, 1\] is -1"),
        ({"lengths": [33, 5]}, "sequence 0's length of 33"),
        ({"query_starts": [0, 2, 1]}, "must rise"),
        ({"query_starts": [0, 1, 4]}, "must rise"),
        ({"query_starts": [0, 3]}, "one more"),
        ({"lengths": [2.0, 5.0]}, "must hold integers"),
    ]:
        with pytest.raises(smalti.ArgumentError, match=message):
            ops.paged_attention(q, cache, cache, **good | changes)
    out = ops.paged_attention(q.requires_grad_(), cache, cache, **good)
    with pytest.raises(smalti.Error, match="no gradient"):
        out.sum().backward()
