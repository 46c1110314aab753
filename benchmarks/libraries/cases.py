"""The calls that are measured. Nothing here knows which compiler will run them."""

import functools
import importlib
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

#: A function, and the arguments to call it with.
Call = tuple[Callable[..., Any], tuple[Any, ...]]

#: For the tensors of one TileOPs call, since many processes hold theirs at once.
MOST_BYTES = 1 << 29

TOKENS, HIDDEN, EXPERTS, CHOSEN, STREAMS = 4096, 7168, 256, 8, 4


@dataclass(frozen=True)
class Case:
    library: str
    family: str
    name: str
    #: Runs in the process that measures, once the compiler is imported.
    make: Callable[[], Call]

    def __str__(self) -> str:
        return f"{self.library} {self.family}: {self.name}"


def shuffled(items: Any, name: Callable[[Any], str] = str) -> list[Any]:
    """In an order that is the same on every run, and that nobody chose."""
    return sorted(items, key=lambda each: zlib.crc32(name(each).encode()))


# ---- TileOPs describes the workloads of each operator in its manifest.


def _call_operator(family: str, operator: str, workload: Any) -> Call:
    tensors = workload.materialize("cuda")
    kind = getattr(importlib.import_module(f"tileops.{family}"), operator)
    made = kind(**workload.arguments(tensors))
    names = [name for name in tensors if name in workload.signature.inputs]

    def call(*values: Any) -> Any:
        return made(**dict(zip(names, values, strict=True)))

    return call, tuple(tensors[name] for name in names)


def _workloads(operator: str, entry: dict[str, Any]) -> Iterator[Any]:
    from tileops import manifest

    plan = manifest.entry_plan(operator, entry, manifest.load_adts())
    for row in shuffled(entry["workloads"], lambda row: f"{operator} {row['label']}"):
        types = shuffled(row.get("dtype_cases") or [{}], lambda each: f"{row['label']} {each}")[0]
        workload = manifest.instantiate(plan, row, types)
        if sum(map(workload.bytes, workload.tensors)) <= MOST_BYTES:
            yield workload


def tileops_cases(per_family: int) -> list[Case]:
    """One workload each, for so many operators of each family."""
    from tileops import manifest

    families = defaultdict(list)
    for operator, entry in shuffled(manifest.load_manifest().items(), lambda item: item[0]):
        found = families[entry["family"]]
        is_wanted = entry.get("status") == "implemented" and len(found) < per_family
        if is_wanted and (workload := next(_workloads(operator, entry), None)):
            make = functools.partial(_call_operator, entry["family"], operator, workload)
            found.append(Case("TileOPs", entry["family"], f"{operator} {workload.case_id}", make))
    return [case for found in families.values() for case in found]


# ---- TileKernels has plain functions. The sizes are those of one layer of DeepSeek-V3.


def _normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device="cuda").to(dtype)


def _floats(*shape: int) -> torch.Tensor:
    return _normal(*shape, dtype=torch.float32)


def _integers(low: int, high: int, *shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    return torch.randint(low, high, shape, device="cuda", dtype=dtype)


def _experts() -> torch.Tensor:
    return _floats(TOKENS, EXPERTS).topk(CHOSEN).indices


def _places(tokens: int) -> torch.Tensor:
    """Where each choice of each token lies among the rows that go to the experts."""
    return torch.randperm(tokens * CHOSEN, device="cuda").int().view(tokens, CHOSEN)


def _scaled(rows: int, columns: int) -> tuple[torch.Tensor, torch.Tensor]:
    """float8 values, and a scale for each block of that many rows and columns."""
    scales = _floats(TOKENS // rows, HIDDEN // columns).abs() + 0.5
    return _normal(TOKENS, HIDDEN, dtype=torch.float8_e4m3fn), scales


def _engram_inputs() -> tuple[torch.Tensor, ...]:
    states, keys = (_normal(TOKENS // 2, STREAMS, HIDDEN) for _ in range(2))
    return states, keys, _normal(TOKENS // 2, HIDDEN), _floats(STREAMS, HIDDEN)


def _engram_gradient_inputs() -> tuple[Any, ...]:
    saved = [_floats(TOKENS // 2, STREAMS).sigmoid() for _ in range(4)]
    return _normal(TOKENS // 2, STREAMS, HIDDEN), *_engram_inputs(), *saved, 1e-6


def _hash_inputs() -> tuple[torch.Tensor, ...]:
    multipliers = _integers(1, 100_000, 2, 3, dtype=torch.int64)
    sizes = _integers(100_000, 1_000_000, 2, 2, 8)
    return _integers(0, 100_000, TOKENS, 3), multipliers, sizes, _integers(0, 1 << 24, 2, 16)


_MIXES = STREAMS * (STREAMS + 2)
_MHC = "modeling.mhc.ops"

#: By module and function, what makes the arguments.
_TILE_KERNELS: dict[tuple[str, str], Callable[[], tuple[Any, ...]]] = {
    ("quant", "per_token_cast"): lambda: (_normal(TOKENS, HIDDEN), "e4m3", 128),
    ("quant", "per_block_cast"): lambda: (_normal(TOKENS, HIDDEN), "e2m1", (32, 32)),
    ("quant", "per_channel_cast"): lambda: (_normal(TOKENS, HIDDEN), "e4m3", 128),
    ("quant", "per_channel_cast_and_transpose"): lambda: (_normal(TOKENS, HIDDEN), "e4m3", 128),
    ("quant", "cast_back"): lambda: (_scaled(128, 128), "bf16", (128, 128)),
    ("quant", "per_token_cast_back"): lambda: (_scaled(1, 128), "bf16", 128),
    ("quant", "per_channel_cast_fused"): lambda: (_scaled(1, 128), "e4m3", 128, False, 128),
    ("quant", "swiglu_forward_and_per_channel_cast_and_transpose"): lambda: (
        _normal(TOKENS, 4096),
        "e4m3",
        128,
    ),
    ("moe", "topk_gate"): lambda: (_floats(TOKENS, EXPERTS), CHOSEN),
    ("moe", "topk_sum_and_topk_group_idx"): lambda: (_floats(TOKENS, 8, EXPERTS // 8), 2, 4),
    ("moe", "top2_sum_gate"): lambda: (
        *(_floats(TOKENS, EXPERTS), _floats(EXPERTS), CHOSEN, 4, 8, False, 1, 2.5),
        *(0, 8, 0, 1, "sigmoid"),
    ),
    ("moe", "group_count"): lambda: (_experts(), EXPERTS),
    ("moe", "normalize_weight"): lambda: (_floats(TOKENS, CHOSEN).sigmoid(),),
    ("moe", "expand_to_fused"): lambda: (
        _normal(TOKENS // 4, HIDDEN),
        _places(TOKENS // 4),
        _integers(0, EXPERTS, TOKENS // 4 * CHOSEN).sort().values,
    ),
    ("moe", "reduce_fused"): lambda: (
        _normal(TOKENS // 4 * CHOSEN, HIDDEN),
        _floats(TOKENS // 4, CHOSEN),
        _places(TOKENS // 4),
    ),
    ("transpose", "transpose"): lambda: (_normal(TOKENS, HIDDEN),),
    ("transpose", "batched_transpose"): lambda: (
        _normal(8, 2048, 2048, dtype=torch.float8_e4m3fn),
    ),
    ("engram", "engram_gate_fwd"): lambda: (*_engram_inputs(), 1e-20, 1e-6),
    ("engram", "engram_gate_bwd"): _engram_gradient_inputs,
    ("engram", "engram_hash"): _hash_inputs,
    (_MHC, "expand_to_mhc"): lambda: (_normal(1, TOKENS // 2, HIDDEN), STREAMS),
    (_MHC, "sinkhorn_normalize"): lambda: (_floats(1, TOKENS, STREAMS, STREAMS),),
    (_MHC, "mhc_pre_split_mixes"): lambda: (
        *(_floats(1, TOKENS, _MIXES), _floats(3), _floats(_MIXES)),
        *(STREAMS, 2.0, 1e-6),
    ),
    (_MHC, "mhc_pre_apply_mix"): lambda: (
        _normal(1, TOKENS // 2, STREAMS, HIDDEN),
        _floats(1, TOKENS // 2, STREAMS, 1),
    ),
    (_MHC, "mhc_post"): lambda: (
        _normal(1, TOKENS // 2, HIDDEN),
        _normal(1, TOKENS // 2, STREAMS, HIDDEN),
        _floats(1, TOKENS // 2, STREAMS, 1),
        _floats(1, TOKENS // 2, STREAMS, STREAMS),
    ),
    (_MHC, "mhc_pre_big_fuse"): lambda: (
        _normal(1, TOKENS // 2, STREAMS, HIDDEN),
        _floats(_MIXES, STREAMS * HIDDEN) / 1000,
        *(_floats(3), _floats(_MIXES), 1e-6, 1e-6, 1e-6, 1.0, 10),
    ),
}


def _call_function(module: str, function: str) -> Call:
    found = getattr(importlib.import_module(f"tile_kernels.{module}"), function)
    return found, _TILE_KERNELS[module, function]()


def tile_kernels_cases() -> list[Case]:
    return [
        Case(
            "TileKernels",
            "mhc" if module == _MHC else module,
            function,
            functools.partial(_call_function, module, function),
        )
        for module, function in _TILE_KERNELS
    ]
