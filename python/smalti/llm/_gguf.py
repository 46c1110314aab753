"""A model as a GGUF file, or as the parts of one."""

from __future__ import annotations

import re
import struct
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smalti._errors import ArgumentError
from smalti._frameworks import numpy_type, require
from smalti.llm._architecture import UNBOUNDED, Activation, Architecture, Mixture, windows_in_turns
from smalti.llm._checkpoint import EXPERT_ROLES, Checkpoint, Matrix, about, checked, unstacked
from smalti.llm._config import other_families_elsewhere
from smalti.llm._gguf_blocks import READERS
from smalti.llm._gguf_vocabulary import stops_of, tokenizer_of
from smalti.llm._options import Options
from smalti.llm._rotation import Rotation, read_rotation
from smalti.llm._text import Tokenizer

NAMES = {
    "embedding": "token_embd",
    "positions": "position_embd",
    "final_norm": "output_norm",
    "head": "output",
    "attention_norm": "blk.{}.attn_norm",
    "after_attention_norm": "blk.{}.post_attention_norm",
    "mlp_norm": "blk.{}.ffn_norm",
    "after_mlp_norm": "blk.{}.post_ffw_norm",
    "out": "blk.{}.attn_output",
    **{role: f"blk.{{}}.attn_{role}" for role in ("q", "k", "v", "qkv", "q_norm", "k_norm")},
    "router": "blk.{}.ffn_gate_inp",
    "experts": "blk.{}.ffn_*_exps",
    **{f"expert_{role}": f"blk.{{}}.ffn_{role}_exps" for role in ("gate", "up", "down")},
    **{role: f"blk.{{}}.ffn_{role}" for role in ("gate", "up", "down")},
}
#: By the file's architecture. Mixtral's is "llama".
_FAMILIES = {name: name for name in ("gemma2", "gemma3", "gpt2", "llama", "qwen2", "qwen3")}
_FAMILIES["qwen3moe"] = "qwen3_moe"
_BIASES = {
    "gpt2": ("qkv", "out", "up", "down", "attention_norm", "mlp_norm", "final_norm"),
    "qwen2": ("q", "k", "v"),
}
#: A file does not say how scores are scaled. The Gemma with this many layers has its own way.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


def parts_of(name: str) -> list[str]:
    """The names of all the files of a model, as llama-gguf-split gives them."""
    if (found := _PART.fullmatch(name)) is None:
        return [name]
    return [f"{found[1]}-{i + 1:05}-of-{found[3]}.gguf" for i in range(max(int(found[3]), 1))]


def block_matrix(kind: str, data: NDArray[Any], block_bytes: int) -> Matrix:
    if kind in ("F16", "F32"):
        return data
    if kind == "BF16":
        return data.view(numpy_type("bfloat16"))
    if kind not in READERS or data.ndim != 2:
        raise ArgumentError(f"it is {kind}; supported: F32, F16, BF16, {', '.join(READERS)}")
    return READERS[kind](data.reshape(len(data), -1, block_bytes))


def _reader_of(gguf: Any, path: Path) -> Any:
    kinds = gguf.GGUFValueType

    class Reader(gguf.GGUFReader):  # type: ignore[misc]
        """The library reads an array by elements: for most of a minute if it is a vocabulary, and
        without end if its length is damaged."""

        def _get_field_parts(self, start: int, kind: int) -> Any:
            if kind != kinds.ARRAY or self.byte_order != "I":
                return super()._get_field_parts(start, kind)
            data = np.asarray(self.data).data
            element, count = struct.unpack_from("=IQ", data, start)
            types, at = [kinds.ARRAY, kinds(element)], start + 12
            if element != kinds.STRING:
                values = np.frombuffer(data, self.gguf_scalar_to_np[types[1]], count, at)
                return at + values.nbytes - start, [values], [0], types
            texts = []
            for _ in range(count):
                (length,) = struct.unpack_from("=Q", data, at)
                at += 8 + length
                texts.append(data[at - length : at])
            return at - start, texts, list(range(count)), types

    return Reader(path)


class GgufFile(Checkpoint):
    def __init__(self, path: Path, ignored: Collection[str]) -> None:
        self._gguf = require("gguf", "reading a GGUF file")
        names = parts_of(path.name)
        parts = [
            self._open(path.with_name(name), number, len(names))
            for number, name in enumerate(names)
        ]
        self._fields = parts[0][0]
        self._tensors = {tensor.name: tensor for _, tensors in parts for tensor in tensors}
        self._unread = set(self._tensors)
        self.architecture = self._read_architecture(ignored)
        self.stops = stops_of(self._fields)

    def _open(self, path: Path, number: int, count: int) -> tuple[dict[str, Any], list[Any]]:
        """The fields and the tensors of one part."""
        subject = "it" if count == 1 else path.name
        if not path.is_file():
            raise ArgumentError(f"the part {path.name} is not in the folder")
        try:
            reader = _reader_of(self._gguf, path)
            fields = {name: field.contents() for name, field in reader.fields.items()}
        except (ValueError, IndexError, KeyError, OverflowError, struct.error) as error:
            raise ArgumentError(f"{subject} is truncated, or is no GGUF file ({error})") from None
        if reader.byte_order != "I":
            raise ArgumentError("its byte order is not this machine's")
        stated = fields.get("split.no", 0), fields.get("split.count") or 1
        if stated != (number, count):
            raise ArgumentError(
                f"{subject} is part {stated[0] + 1} of {stated[1]}, so its name must end in "
                f"-{stated[0] + 1:05}-of-{stated[1]:05}.gguf"
            )
        return fields, reader.tensors

    def _read_architecture(self, ignored: Collection[str]) -> Architecture:
        with other_families_elsewhere():
            kind = Options(self._fields, "the file").one_of("general.architecture", _FAMILIES)
        family, prefix = _FAMILIES[kind], f"{kind}."
        own = {k.removeprefix(prefix): v for k, v in self._fields.items() if k.startswith(prefix)}
        options = Options(own, f"the file's {kind} section")
        if "token_embd.weight" not in self._tensors:
            raise ArgumentError("token_embd.weight is missing")
        width, heads = options.count("embedding_length"), options.count("attention.head_count")
        size = options.count("attention.key_length", width // heads)
        for name in ("attention.value_length", "rope.dimension_count"):
            options.one_of(name, [size], size)
        layers = options.count("block_count")
        windows, gemma = (UNBOUNDED,) * layers, {}
        is_gemma, is_third = kind.startswith("gemma"), kind == "gemma3"
        rotations = (
            [] if kind == "gpt2" else [self._rotation(options, size, 1e6 if is_third else 1e4)]
        )
        if is_gemma:
            window = options.count("attention.sliding_window", 4096)
            windows = windows_in_turns(window, layers, 6 if is_third else 2)
            gemma = {
                "query_scalar": float(
                    width // heads if layers == _GEMMA_27B_LAYERS[kind] else size
                ),
                "attention_cap": 0 if is_third else options.cap("attn_logit_softcapping", 50),
                "logit_cap": options.cap("final_logit_softcapping", 0 if is_third else 30),
            }
        if is_third:
            local = {"rope_theta": options.number("rope.freq_base_swa", 10000)}
            rotations.append(read_rotation(local, size, ()))
        inner, mixture = options.count("feed_forward_length"), None
        if experts := options.count("expert_count", 0, least=0):
            of_expert = options.count("expert_feed_forward_length", inner)
            mixture = Mixture(experts, options.count("expert_used_count"), of_expert)
        norm = "layer_norm_epsilon" if family == "gpt2" else "layer_norm_rms_epsilon"
        found = Architecture(
            family=family,
            vocabulary=int(self._tensors["token_embd.weight"].shape[-1]),
            width=width,
            inner=inner,
            heads=heads,
            kv_heads=options.count("attention.head_count_kv", heads),
            head_size=size,
            context=options.count("context_length"),
            windows=windows,
            epsilon=options.number(f"attention.{norm}", may_be_zero=True),
            activation=Activation("gelu_tanh" if is_gemma or kind == "gpt2" else "silu"),
            ties_head="output.weight" not in self._tensors,
            rotations=tuple(rotations),
            mixture=mixture,
            biases=_BIASES.get(family, ()),
            **gemma,
        )
        options.finish({"vocab_size", *ignored})
        return found

    def _rotation(self, options: Options, size: int, base: float) -> Rotation:
        stated: dict[str, Any] = {"rope_theta": options.number("rope.freq_base", base)}
        kind = options.one_of("rope.scaling.type", ["none", "linear", "yarn"], "linear")
        if kind != "none":
            factor = options.number("rope.scaling.factor", 1, may_be_zero=True) or 1
            stated |= {"rope_type": kind, "factor": factor}
        if kind == "yarn":
            original = options.count("rope.scaling.original_context_length")
            stated["original_max_position_embeddings"] = original
        rotation = read_rotation(stated, size, ())
        if (stretches := self._find("rope_freqs.weight")) is None:
            return rotation
        with about("rope_freqs.weight"):
            frequencies = rotation.frequencies / checked(stretches, (size // 2,))
        return rotation._replace(frequencies=tuple(frequencies.tolist()))

    def _find(self, name: str, role: str = "") -> Any:
        if name not in self._tensors:
            return None
        self._unread.discard(name)
        tensor = self._tensors[name]
        data = np.asarray(tensor.data)
        if role in ("q", "k") and self.architecture.family == "llama":
            # The file has the two of each rotary pair side by side.
            size = self.architecture.head_size
            if len(data) % size == 0:
                data = data[np.arange(len(data)).reshape(-1, size // 2, 2).swapaxes(1, 2).ravel()]
        if role in EXPERT_ROLES:
            data = data.reshape(-1, data.shape[-1])
        _, block_bytes = self._gguf.GGML_QUANT_SIZES[tensor.tensor_type]
        return block_matrix(tensor.tensor_type.name, data, block_bytes)

    def find_experts(self, layer: int) -> Iterator[list[Any]]:
        experts, stacks = self.architecture.shape_of("router")[0], []
        for role in EXPERT_ROLES:
            rows, columns = self.architecture.shape_of(role)
            with about(name := self.name_of(role, layer)):
                stack = checked(self.find_weight(role, name), (experts * rows, columns))
            stacks.append(unstacked(stack, experts))
        return map(list, zip(*stacks, strict=True))

    def name_of(self, role: str, layer: int | None) -> str:
        return NAMES[role].format(layer)

    def find_weight(self, role: str, name: str) -> Any:
        return self._find(f"{name}.weight", role)

    def find_bias(self, role: str, name: str) -> Any:
        return self._find(f"{name}.bias", role)

    def unread(self) -> list[str]:
        return sorted(self._unread)

    def tokenizer(self) -> Tokenizer | None:
        return tokenizer_of(self._fields)
