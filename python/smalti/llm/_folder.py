"""A model as transformers saves it: config.json, safetensors files and a tokenizer."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smalti._errors import ArgumentError
from smalti._frameworks import numpy_type, require
from smalti.llm._architecture import Architecture
from smalti.llm._checkpoint import EXPERT_ROLES, Checkpoint, Matrix, about, checked, unstacked
from smalti.llm._config import read_config
from smalti.llm._options import Options, read_json
from smalti.llm._packed import Ready, packing_of
from smalti.llm._text import Tokenizer, tokenizer_in
from smalti.quant import QuantizedWeight

OF_ONE_EXPERT = re.compile(r"\.experts\.\d")
WEIGHTS = "model.safetensors"
_FLOATS = ("float16", "bfloat16", "float32", "float64")

_LLAMA_NAMES = {
    "embedding": "embed_tokens",
    "final_norm": "norm",
    "head": "lm_head",
    "attention_norm": "layers.{}.input_layernorm",
    "mlp_norm": "layers.{}.post_attention_layernorm",
    "out": "layers.{}.self_attn.o_proj",
    **{role: f"layers.{{}}.self_attn.{role}_proj" for role in ("q", "k", "v")},
    **{role: f"layers.{{}}.mlp.{role}_proj" for role in ("gate", "up", "down")},
    **{role: f"layers.{{}}.self_attn.{role}" for role in ("q_norm", "k_norm", "sinks")},
    "router": "layers.{}.mlp.gate",
    "experts": "layers.{}.mlp.experts",
}
_GEMMA_NAMES = {
    **_LLAMA_NAMES,
    "after_attention_norm": "layers.{}.post_attention_layernorm",
    "mlp_norm": "layers.{}.pre_feedforward_layernorm",
    "after_mlp_norm": "layers.{}.post_feedforward_layernorm",
}
_NAMES = {
    "gemma2": _GEMMA_NAMES,
    "gemma3": _GEMMA_NAMES,
    "gpt_oss": {**_LLAMA_NAMES, "router": "layers.{}.mlp.router"},
    "gpt2": {
        "embedding": "wte",
        "positions": "wpe",
        "final_norm": "ln_f",
        "head": "lm_head",
        "attention_norm": "h.{}.ln_1",
        "qkv": "h.{}.attn.c_attn",
        "out": "h.{}.attn.c_proj",
        "mlp_norm": "h.{}.ln_2",
        "up": "h.{}.mlp.c_fc",
        "down": "h.{}.mlp.c_proj",
    },
}
#: Masks and frequencies that older checkpoints hold, and what is only for images.
_REDUNDANT = re.compile(
    r"(\.attn\.(masked_)?bias|\.inv_freq)$|^(vision_tower|multi_modal_projector)\."
)


def gate_and_up_rows(model: Architecture) -> tuple[slice, slice]:
    """In an expert's matrix that has both."""
    inner = model.shape_of("expert_up")[0]
    return np.s_[::2, 1::2] if model.is_gpt_oss else np.s_[:inner, inner:]


def names_of(family: str) -> dict[str, str]:
    """By role, with a place for the layer."""
    return _NAMES.get(family, _LLAMA_NAMES)


def plain_name(key: str) -> str:
    """As a layer of transformers 5 calls the tensor."""
    name = re.sub(r"^((model|transformer|language_model)\.)+", "", key)
    name = name.replace(".block_sparse_moe.", ".mlp.")
    for old, new in (("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj")):
        name = re.sub(rf"(\.experts\.\d+\.){old}\.", rf"\g<1>{new}.", name)
    return name


def _float8_tensor(path: Path, key: str) -> NDArray[Any]:
    """safetensors has checked the file, but gives NumPy no such type."""
    with path.open("rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[key]
        start, end = entry["data_offsets"]
        data = np.fromfile(file, np.uint8, end - start, offset=start)
    return data.view(numpy_type("float8_e4m3fn")).reshape(entry["shape"])


class Tensors:
    """Those of one safetensors file, or of the shards that an index lists."""

    def __init__(self, folder: Path) -> None:
        self._safetensors = require("safetensors", "loading a model")
        require("ml_dtypes", "loading a model")  # It gives NumPy bfloat16.
        files, index = [WEIGHTS], folder / f"{WEIGHTS}.index.json"
        # As in transformers, the one file wins over an index that an earlier save left.
        if not (folder / WEIGHTS).is_file():
            shards = Options(read_json(index, {}), index.name).section("weight_map")
            files = sorted(set(map(str, shards.values())))
        if not files:
            raise ArgumentError(
                f"there is no {WEIGHTS}. Files such as pytorch_model.bin are pickles, which can "
                "run code and are never loaded: save the model as safetensors"
            )
        self._places: dict[str, tuple[Any, str, Path]] = {}
        for name in files:
            if Path(name).name != name or not (folder / name).is_file():
                raise ArgumentError(f"the shard {name} is not in the folder")
            try:
                file = self._safetensors.safe_open(folder / name, "numpy")
            except self._safetensors.SafetensorError as error:
                raise ArgumentError(f"{name} is truncated or damaged ({error})") from None
            for key in file.keys():  # noqa: SIM118
                self._places[plain_name(key)] = file, key, folder / name
        #: Each tensor's name in its file.
        self.names = {name: key for name, (_, key, _) in self._places.items()}
        self.unread = set(self._places)

    def find(self, name: str) -> Any:
        if name not in self._places:
            return None
        self.unread.discard(name)
        file, key, shard = self._places[name]
        try:
            is_float8 = file.get_slice(key).get_dtype() == "F8_E4M3"
            return _float8_tensor(shard, key) if is_float8 else file.get_tensor(key)
        except (self._safetensors.SafetensorError, AttributeError, TypeError) as error:
            raise ArgumentError(f"{key} of {shard.name} cannot be read ({error})") from None


class Folder(Checkpoint):
    def __init__(self, folder: Path, ignored: Collection[str]) -> None:
        self.folder = folder
        self.config = config = read_json(folder / "config.json")
        self.architecture = read_config(config, ignored)
        stated = config.get("quantization_config")
        if stated is None and (folder / "quantize_config.json").is_file():
            stated = read_json(folder / "quantize_config.json")
        self.packing = None if stated is None else packing_of(stated, folder, ignored)
        generation = read_json(folder / "generation_config.json", {})
        self.stops = Options(generation, "generation_config.json").tokens(
            "eos_token_id", Options(config, "config.json").tokens("eos_token_id")
        )
        self.dtype = config.get("dtype") or config.get("torch_dtype")
        self.tensors = Tensors(folder)
        if (
            self.architecture.ties_head
            and (head := self.tensors.find("lm_head.weight")) is not None
        ):
            # As in transformers, a head that is stored with other values is not tied after all.
            table = self.tensors.find(f"{self.name_of('embedding', None)}.weight")
            is_tied = np.array_equal(head, table)
            self.architecture = dataclasses.replace(self.architecture, ties_head=is_tied)

    def replace(self, weights: Mapping[str, QuantizedWeight]) -> None:
        """From now on these stand for the floats of the same names."""
        self.packing = Ready(weights)
        self.tensors.unread -= {
            each for each in self.tensors.names if each in weights or OF_ONE_EXPERT.search(each)
        }

    def name_of(self, role: str, layer: int | None) -> str:
        return names_of(self.architecture.family)[role].format(layer)

    def find_weight(self, role: str, name: str) -> Matrix | None:
        shape = self.architecture.shape_of(role)
        if self.packing is not None and len(shape) == 2:
            packed = self.packing.read(self.tensors.find, name, shape)
            if packed is not None:
                return packed
        if role == "sinks":
            return self._floats(name)
        weight = self._floats(f"{name}.weight")
        if weight is None:
            return None
        if len(shape) == 1:
            return weight.astype(np.float32) + np.float32(self.architecture.is_gemma)
        return weight.T if self.architecture.is_gpt2 and name.startswith("h.") else weight

    def find_bias(self, role: str, name: str) -> NDArray[Any] | None:
        return self._floats(f"{name}.bias")

    def find_experts(self, layer: int) -> Iterator[list[Any]]:
        model, prefix = self.architecture, self.name_of("experts", layer)
        experts, inner = model.shape_of("router")[0], model.shape_of("expert_up")[0]
        both = self._stack(f"{prefix}.gate_up_proj", (experts, 2 * inner, model.width))
        if both is None:
            for expert in range(experts):
                yield [
                    self.matrix(role, f"{prefix}.{expert}.{role.removeprefix('expert_')}_proj")
                    for role in EXPERT_ROLES
                ]
            return
        downs = self._stack(f"{prefix}.down_proj", (experts, model.width, inner))
        if downs is None:
            raise ArgumentError(f"{prefix}.down_proj: the tensor is missing")
        for own, down in zip(both, downs, strict=True):
            yield [*(own[rows] for rows in gate_and_up_rows(model)), down]

    def expert_biases(self, layer: int) -> list[Any] | None:
        model, prefix = self.architecture, self.name_of("experts", layer)
        if not model.is_gpt_oss:
            return None
        found, experts = [], model.shape_of("router")[0]
        for name, rows in (("gate_up", 2 * model.inner), ("down", model.width)):
            with about(name := f"{prefix}.{name}_proj_bias"):
                found.append(checked(self._floats(name), (experts, rows)))
        return [*(found[0][:, rows] for rows in gate_and_up_rows(model)), found[1]]

    def _stack(self, name: str, shape: tuple[int, int, int]) -> list[Matrix] | None:
        """Each expert's (out, in), if one tensor has them all. gpt-oss keeps them transposed."""
        is_transposed, (experts, rows, columns) = self.architecture.is_gpt_oss, shape
        with about(name):
            if self.packing is not None:
                packed = self.packing.read_stack(self.tensors.find, name, shape, is_transposed)
                if packed is not None:
                    return unstacked(checked(packed, (experts * rows, columns)), experts)
            if (floats := self._floats(name)) is None:
                return None
            checked(floats, (experts, columns, rows) if is_transposed else shape)
            return list(floats.swapaxes(1, 2) if is_transposed else floats)

    def unread(self) -> list[str]:
        return sorted(name for name in self.tensors.unread if not _REDUNDANT.search(name))

    def tokenizer(self) -> Tokenizer | None:
        return tokenizer_in(self.folder, self.config)

    def _floats(self, name: str) -> NDArray[Any] | None:
        found: NDArray[Any] | None = self.tensors.find(name)
        if found is not None and found.dtype.name not in _FLOATS:
            with about(name):
                raise ArgumentError(f"it holds {found.dtype}, and no known packing explains that")
        return found
