"""The packings of quantised layers in safetensors files: GPTQ, AWQ, FP8, compressed-tensors,
gpt-oss's MXFP4 and Smalti's own."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smalti import quant
from smalti._errors import ArgumentError
from smalti.llm._options import Options
from smalti.quant import _files
from smalti.quant._codes import Bytes, code_values, pack_rows, unpack_rows
from smalti.quant._formats import Format, format_of
from smalti.quant._parts import Parts

Find = Callable[[str], Any]
#: The rows and the columns that share a scale.
_Block = tuple[int, int]
_SCALE_TYPES = ("float16", "bfloat16", "float32")

#: Options that steered the quantiser, or that choose another library's kernels.
_IDLE = {
    *("backend", "batch_size", "block_name_to_quantize", "cache_block_outputs", "damp_percent"),
    *("damp_auto_increment", "dataset", "desc_act", "disable_exllama", "do_fuse", "exllama_config"),
    *("fuse_max_seq_len", "lm_head", "max_input_length", "meta", "model_file_base_name", "sym"),
    *("model_name_or_path", "model_seqlen", "module_name_preceding_first_block", "pad_token_id"),
    *("modules_in_block_to_quantize", "modules_to_fuse", "modules_to_not_convert", "tokenizer"),
    *("static_groups", "true_sequential", "use_cuda_fp16", "use_exllama", "act_group_aware"),
    *("global_compression_ratio", "ignore", "quantization_status", "version"),
    *("dequantize", "mse", "offload_to_disk", "offload_to_disk_path", "pack_impl"),
}


class Packing:
    def read(self, find: Find, name: str, shape: tuple[int, ...]) -> Parts | None:
        """None for a layer that was left dense."""
        return None

    def read_stack(
        self, find: Find, name: str, shape: tuple[int, ...], is_transposed: bool
    ) -> Parts | None:
        """The rows of all the experts in turn, if one packed tensor has them."""
        return None


def _tensor(find: Find, name: str, shape: tuple[int, ...], *types: str) -> NDArray[Any]:
    found: NDArray[Any] | None = find(name)
    if found is None or found.shape != shape or found.dtype.name not in types:
        seen = "missing" if found is None else f"{found.dtype} {found.shape}"
        raise ArgumentError(f"{name} is {seen}, and must be {types[0]} {shape}")
    return found


def _bytes(words: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(words).view(np.uint8)


def _in_order(parts: Parts, find: Find, name: str) -> Parts:
    """With its columns group after group, if a tensor of that name says which group each is in."""
    if find(name) is None:
        return parts
    groups = _tensor(find, name, (parts.columns,), "int32", "int64")
    plain, order = np.arange(parts.columns) // parts.group, np.argsort(groups, kind="stable")
    if (groups[order] != plain).any():
        raise ArgumentError(f"{name} does not put {parts.group} columns in each group")
    if (groups == plain).all():
        return parts
    codes = pack_rows(unpack_rows(parts.codes, parts.bits, parts.columns)[:, order], parts.bits)
    return dataclasses.replace(parts, codes=codes, order=tuple(order.tolist()))


class _Grouped(Packing):
    """What GPTQ and AWQ share: int32 words, and scales of (groups, out)."""

    def __init__(self, options: Options, widths: Collection[int]) -> None:
        self.bits = int(options.one_of("bits", widths))
        self.group = options.count("group_size", least=-1)
        if self.group != -1 and (self.group < 16 or self.group % 16):
            options.refuse("group_size", self.group, "it must be -1 or a multiple of 16")
        options.one_of("pack_dtype", ["int32"], "int32")
        options.one_of("dynamic", [{}], {})

    def words(self, count: int) -> int:
        return -(-count * self.bits // 32)

    def groups(self, find: Find, name: str, shape: tuple[int, ...]) -> tuple[Any, Bytes]:
        """Scales and zero points, in the order of the file."""
        count = 1 if self.group == -1 else -(-shape[1] // self.group)
        scales = _tensor(find, f"{name}.scales", (count, shape[0]), *_SCALE_TYPES)
        zeros = _tensor(find, f"{name}.qzeros", (count, self.words(shape[0])), "int32")
        return scales, self.zero_points(zeros, shape[0])

    def zero_points(self, words: NDArray[np.int32], count: int) -> Bytes:
        return unpack_rows(_bytes(words), self.bits, count)

    def format(self, scales: NDArray[Any]) -> Format:
        return format_of(f"uint{self.bits}", self.group, scales.dtype.name, True, None, None)


class Gptq(_Grouped):
    def __init__(self, options: Options) -> None:
        super().__init__(options, [2, 3, 4, 8])
        kinds = ["gptq", "gptq_v2"]
        kind = options.one_of("checkpoint_format", kinds, options.one_of("format", kinds, "gptq"))
        options.one_of("is_marlin_format", [False], False)
        self._stores_zeros_less_one = kind == "gptq"

    def zero_points(self, words: NDArray[np.int32], count: int) -> Bytes:
        """Version 1 takes a one from all the zero points of a word at once, so a zero borrows from
        its neighbour. Those of three bits straddle words, and each wraps around by itself."""
        if not self._stores_zeros_less_one:
            return super().zero_points(words, count)
        largest = (1 << self.bits) - 1
        if self.bits == 3:
            return (super().zero_points(words, count) + np.uint8(1)) & largest
        return super().zero_points(words + np.int32(0xFFFFFFFF // largest), count)

    def read(self, find: Find, name: str, shape: tuple[int, ...]) -> Parts | None:
        if find(f"{name}.scales") is None:
            return None
        rows, columns = shape
        words = _tensor(find, f"{name}.qweight", (self.words(columns), rows), "int32")
        codes = _bytes(words.T)[:, : -(-columns * self.bits // 8)]
        scales, zeros = self.groups(find, name, shape)
        parts = Parts(self.format(scales), columns, codes, scales.T, pack_rows(zeros.T, self.bits))
        return _in_order(parts, find, f"{name}.g_idx")


class Awq(_Grouped):
    #: Where each of eight neighbouring rows lies among a word's nibbles.
    _PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])

    def __init__(self, options: Options) -> None:
        super().__init__(options, [4])
        for name in ("version", "format", "checkpoint_format"):
            options.one_of(name, ["gemm", "GEMM"], "gemm")
        options.one_of("zero_point", [True], True)

    def read(self, find: Find, name: str, shape: tuple[int, ...]) -> Parts | None:
        if find(f"{name}.scales") is None:
            return None
        rows, columns = shape
        if rows % 8:
            raise ArgumentError(f"AWQ packs eight rows to a word, and there are {rows}")
        words = _tensor(find, f"{name}.qweight", (columns, rows // 8), "int32")
        scales, zeros = self.groups(find, name, shape)
        places = (np.arange(0, rows, 8)[:, None] + self._PLACES).ravel()
        codes = pack_rows(unpack_rows(_bytes(words), 4, rows).T[places], 4)
        return Parts(self.format(scales), columns, codes, scales.T, pack_rows(zeros.T[places], 4))


def _by_blocks(
    find: Find, name: str, shape: tuple[int, ...], blocks: Iterable[_Block]
) -> tuple[Any, int]:
    """Each row's scales, and the columns that share one, by the block that fits their shape."""
    found, (rows, columns) = find(name), shape
    if found is None or found.dtype.name not in _SCALE_TYPES:
        raise ArgumentError(f"{name} is missing, or is no float")
    found = found.reshape(1, 1) if found.size == 1 else found
    for height, width in [(rows, columns), (1, columns), *blocks]:
        if found.shape == (-(-rows // height), -(-columns // width)):
            return found.repeat(height, axis=0)[:rows], -1 if width >= columns else width
    raise ArgumentError(f"{name} is {found.shape}, which fits none of the configuration's groups")


def _plain_bytes(
    find: Find, name: str, scale_name: str, shape: tuple[int, ...], blocks: Iterable[_Block]
) -> Parts:
    """A `weight` of float8 or int8. Activations stay unrounded, so their scales are dropped."""
    codes = _tensor(find, f"{name}.weight", shape, "float8_e4m3fn", "int8")
    scales, group = _by_blocks(find, f"{name}.{scale_name}", shape, blocks)
    zeros = find(f"{name}.weight_zero_point")
    if zeros is not None and zeros.astype(np.float32).any():
        raise ArgumentError("zero points are read only in the format pack-quantized")
    stated = format_of(codes.dtype.name, group, scales.dtype.name, False, None, None)
    return Parts(stated, shape[1], _bytes(codes), scales)


def _block_of(options: Options, name: str) -> list[_Block]:
    block = options.take(name, [])
    is_pair = isinstance(block, list) and [type(each) for each in block] == [int, int]
    if block != [] and not (is_pair and min(block) > 0):
        options.refuse(name, block, "it must be a number of rows and one of columns")
    return [(block[0], block[1])] if block else []


def _drop_activations(find: Find, name: str) -> None:
    for part in ("input_scale", "input_zero_point", "input_global_scale", "activation_scale"):
        find(f"{name}.{part}")


class Fp8(Packing):
    """With a scale for the tensor, for each row, or for each block."""

    def __init__(self, options: Options) -> None:
        self._blocks = _block_of(options, "weight_block_size")
        options.one_of("activation_scheme", ["dynamic", "static"], "dynamic")
        options.one_of("fmt", ["e4m3"], "e4m3")
        options.one_of("expert_dtype", ["fp8"], "fp8")
        for name in ("ignored_layers", "modules_to_convert", "scale_fmt"):
            options.take(name, None)

    def read(self, find: Find, name: str, shape: tuple[int, ...]) -> Parts | None:
        # Both names are for what multiplies the codes.
        for scale_name in ("weight_scale_inv", "weight_scale"):
            if find(f"{name}.{scale_name}") is not None:
                _drop_activations(find, name)
                return _plain_bytes(find, name, scale_name, shape, self._blocks)
        return None


class CompressedTensors(Packing):
    """A layer's tensors tell its format, and the configuration's groups its blocks and widths."""

    _FORMATS = ("float", "int", "naive", "pack", "mxfp4-pack", "nvfp4-pack")

    def __init__(self, options: Options) -> None:
        options.one_of(
            "format", [*(f"{each}-quantized" for each in self._FORMATS), "mixed-precision"]
        )
        for name in ("kv_cache_scheme", "sparsity_config", "transform_config"):
            options.one_of(name, [{}], {})
        self._blocks: list[_Block] = []
        self._widths: set[int] = set()
        for name, group in options.section("config_groups").items():
            where = f"{name} of config_groups"
            weights = Options(Options(group, where).section("weights"), where)
            self._widths.add(weights.count("num_bits", 8))
            self._blocks += _block_of(weights, "block_structure")
            if (size := weights.count("group_size", -1, least=-1)) > 0:
                self._blocks.append((1, size))

    def read(self, find: Find, name: str, shape: tuple[int, ...]) -> Parts | None:
        if find(f"{name}.weight_scale") is None:
            return None
        _drop_activations(find, name)
        packed = find(f"{name}.weight_packed")
        if packed is None:
            parts = _plain_bytes(find, name, "weight_scale", shape, self._blocks)
        else:
            parts = (self._integers if packed.dtype == np.int32 else self._floats)(
                find, name, shape
            )
        return _in_order(parts, find, f"{name}.weight_g_idx")

    def _integers(self, find: Find, name: str, shape: tuple[int, ...]) -> Parts:
        """Codes and zero points count from the least integer, and fill words from the low end."""
        rows, columns = shape
        find(f"{name}.weight_shape")
        count = find(f"{name}.weight_packed").shape[-1]
        fitting = [bits for bits in self._widths & {4, 8} if -(-columns * bits // 32) == count]
        if len(fitting) != 1:
            raise ArgumentError(
                "weight_packed has neither the 4 nor the 8 bits of a group of the configuration"
            )
        (bits,) = fitting
        codes = _bytes(_tensor(find, f"{name}.weight_packed", (rows, count), "int32"))
        scales, group = _by_blocks(find, f"{name}.weight_scale", shape, self._blocks)
        zeros = None
        if find(f"{name}.weight_zero_point") is not None:
            sides = (-(-rows * bits // 32), scales.shape[1])
            words = _tensor(find, f"{name}.weight_zero_point", sides, "int32")
            zeros = pack_rows(unpack_rows(_bytes(words.T), bits, rows).T, bits)
        stated = format_of(f"uint{bits}", group, scales.dtype.name, zeros is not None, None, None)
        return Parts(stated, columns, codes[:, : -(-columns * bits // 8)], scales, zeros)

    def _floats(self, find: Find, name: str, shape: tuple[int, ...]) -> Parts:
        rows, columns = shape
        codes = _tensor(find, f"{name}.weight_packed", (rows, columns // 2), "uint8")
        if find(f"{name}.weight_global_scale") is None:
            return mxfp4_parts(
                codes, _tensor(find, f"{name}.weight_scale", (rows, -(-columns // 32)), "uint8")
            )
        scales = _tensor(find, f"{name}.weight_scale", (rows, -(-columns // 16)), "float8_e4m3fn")
        divisor = _tensor(find, f"{name}.weight_global_scale", (1,), "float32")[0]
        if not divisor > 0:
            raise ArgumentError(f"weight_global_scale is {divisor}")
        stated = format_of("nvfp4", None, None, None, None, None)
        return Parts(stated, columns, codes, scales.astype(np.float32), factor=1 / float(divisor))


class Mxfp4Experts(Packing):
    """As gpt-oss is published."""

    def read_stack(
        self, find: Find, name: str, shape: tuple[int, ...], is_transposed: bool
    ) -> Parts | None:
        if find(f"{name}_scales") is None:
            return None
        blocks = *shape[:2], shape[2] // 32
        exponents = _tensor(find, f"{name}_scales", blocks, "uint8").reshape(-1, blocks[2])
        codes = _tensor(find, f"{name}_blocks", (*blocks, 16), "uint8")
        return mxfp4_parts(codes.reshape(len(exponents), -1), exponents)


def mxfp4_parts(codes: Bytes, exponents: Bytes) -> Parts:
    stated = format_of("mxfp4", None, None, None, None, None)
    return Parts(stated, 2 * codes.shape[1], codes, code_values("float8_e8m0fnu")[exponents])


class Own(Packing):
    """Each quantised layer is a file of `smalti.quant`. Its bytes stand where its floats would."""

    def __init__(self, options: Options, folder: Path) -> None:
        self._version = options.one_of("format_version", [1, _files.FOLDER_VERSION])
        for name in ("type", "dtype", "group_size", "skip", "include", "transposed", "options"):
            options.take(name, None)  # Each file has its own format.
        self._folder = folder

    def read(self, find: Find, name: str, shape: tuple[int, ...]) -> Parts | None:
        if self._version == 1:
            path = self._folder / f"{name}.quant.safetensors"
            return Parts.of(quant.load(path)) if path.is_file() else None
        # GPT-2's layers are (in, out).
        return self.read_stack(find, f"{name}.weight", shape, name.startswith("h."))

    def read_stack(
        self, find: Find, name: str, shape: tuple[int, ...], is_transposed: bool
    ) -> Parts | None:
        file = find(name)
        if file is None or file.dtype != np.uint8 or file.ndim != 1:
            return None
        header, weight, says_transposed = _files.decode(file.tobytes())
        if says_transposed != is_transposed:
            raise ArgumentError("it was quantised along its other axis")
        if header.shape != shape:
            raise ArgumentError(f"it is {header.shape}, and the model needs {shape}")
        return Parts.of(quant.QuantizedWeight(header, weight))


class Ready(Packing):
    """Weights that calibration has made, by the names of their floats."""

    def __init__(self, weights: Mapping[str, quant.QuantizedWeight]) -> None:
        self._weights = dict(weights)

    def read(self, find: Find, name: str, shape: tuple[int, ...]) -> Parts | None:
        return self.read_stack(find, f"{name}.weight", shape, False)

    def read_stack(
        self, find: Find, name: str, shape: tuple[int, ...], is_transposed: bool
    ) -> Parts | None:
        return Parts.of(self._weights.pop(name)) if name in self._weights else None


def packing_of(stated: Mapping[str, Any], folder: Path, ignored: Collection[str]) -> Packing:
    options = Options(stated, "quantization_config")
    readers: dict[str, Callable[[Options], Packing]] = {
        "awq": Awq,
        "compressed-tensors": CompressedTensors,
        "fp8": Fp8,
        "mxfp4": lambda _: Mxfp4Experts(),
        "gptq": Gptq,
        "smalti": lambda given: Own(given, folder),
    }
    # GPTQModel names the method under both keys, and the first GPTQ files under neither.
    named = options.one_of("method", readers, "gptq")
    method = options.one_of("quant_method", [named] if stated.get("method") else readers, named)
    packing = readers[method](options)
    options.finish({*_IDLE, *ignored}, ("_",))
    return packing
