"""A weight as a safetensors file. docs/quant.md describes the format."""

from __future__ import annotations

import contextlib
import json
import math
import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from smalti import _core
from smalti._errors import ArgumentError, Error
from smalti._frameworks import require
from smalti.quant._codes import code_values
from smalti.quant._formats import Format

_KIND = "smalti.quant"
_VERSION = 1
#: Of a model's folder. In version 1 each weight was a file; in 2 its bytes are a tensor.
FOLDER_VERSION = 2
#: What such a folder says where `bits` chose the types. Each weight has its own in its file.
MIXED_TYPE = "uint4"

Tensors = dict[str, NDArray[Any]]


class Header(NamedTuple):
    """All of a weight but its arrays."""

    format: Format
    shape: tuple[int, ...]
    source_dtype: str
    error: float
    max_error: float


def _scale_bits(scales: NDArray[np.float32], name: str) -> NDArray[Any]:
    """NumPy has only two of the scale types, so the others are stored as their codes."""
    if name in ("float32", "float16"):
        return scales.astype(name)
    if name == "bfloat16":
        return (scales.view(np.uint32) >> 16).astype(np.uint16)
    patterns = code_values(name).view(np.uint32)
    order = np.argsort(patterns)
    return order[np.searchsorted(patterns[order], scales.view(np.uint32))].astype(np.uint8)


def _tensors_of(weight: _core.Weight, scale_dtype: str) -> Tensors:
    tensors: Tensors = {
        "codes": weight.codes,
        "factor": np.array([weight.factor], np.float32),
        "order": np.array(weight.order, np.int32),
        "positions": weight.positions,
        "scales": _scale_bits(weight.scales, scale_dtype),
        "zeros": weight.zeros,
    }
    return {name: array for name, array in tensors.items() if array.size}


def _checksum(description: str, tensors: Tensors) -> str:
    total = zlib.crc32(description.encode())
    for name in sorted(tensors):
        total = zlib.crc32(np.ascontiguousarray(tensors[name]).data, total)
    return f"{total:08x}"


def _contents(data: bytes | memoryview) -> tuple[dict[str, Any], int]:
    """A safetensors file's table of contents, and where that ends."""
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(bytes(data[8:end])), end


def encode(header: Header, weight: _core.Weight, is_transposed: bool = False) -> bytes:
    """`is_transposed` is for a model that holds the weight as (in, out)."""
    fields = header._asdict()
    description = json.dumps({**fields.pop("format")._asdict(), **fields})
    tensors = _tensors_of(weight, header.format.scale_dtype)
    metadata = {
        "format": _KIND,
        "format_version": str(_VERSION),
        "weight": description,
        "crc32": _checksum(description, tensors),
        **({"transposed": "true"} if is_transposed else {}),
    }
    require("safetensors", "saving a weight")
    data = require("safetensors.numpy", "saving a weight").save(tensors, metadata)
    # The library's order is random, and one weight should always give the same bytes.
    contents, end = _contents(data)
    ordered = json.dumps(contents, sort_keys=True, separators=(",", ":")).encode().ljust(end - 8)
    return b"".join([data[:8], ordered, memoryview(data)[end:]])


def write(path: str | os.PathLike[str], header: Header, weight: _core.Weight) -> None:
    _core.write_file(path, encode(header, weight))


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    """Turns whatever a damaged file causes into an ArgumentError."""
    safetensors = require("safetensors", "loading a weight")
    try:
        yield
        return
    except safetensors.SafetensorError as error:
        problem = f"it is truncated, or is no safetensors file ({error})"
    except Error as error:
        problem = str(error)
    except (KeyError, TypeError, ValueError) as error:
        problem = f"its description is damaged ({type(error).__name__}: {error})"
    raise ArgumentError(problem) from None


def describe(data: bytes | memoryview) -> tuple[Header, bool]:
    """What `decode` gives, but for the arrays, which are neither read nor checked."""
    with _explaining():
        metadata = _metadata(data)
        return _header(metadata), "transposed" in metadata


def decode(data: bytes) -> tuple[Header, _core.Weight, bool]:
    """The reverse of `encode`."""
    with _explaining():
        tensors = require("safetensors.numpy", "loading a weight").load(data)
        metadata = _metadata(data)
        return *_parse(metadata, tensors), "transposed" in metadata


def read(path: str | os.PathLike[str]) -> tuple[Header, _core.Weight]:
    with open(path, "rb") as file:
        data = file.read()
    try:
        return decode(data)[:2]
    except ArgumentError as error:
        raise ArgumentError(f"{os.fspath(path)} cannot be loaded: {error}") from None


def check_folder_version(stated: Mapping[str, Any], reader: str) -> None:
    """Of a `quantization_config`, for a reader that knows only the present version."""
    version = stated.get("format_version", FOLDER_VERSION)
    if version == 1:
        raise ArgumentError(
            "the folder has format version 1, which only smalti.llm.load reads. For "
            f"{reader}, convert the model again"
        )
    if version != FOLDER_VERSION:
        raise ArgumentError(f"the folder has format version {version}: upgrade Smalti")


def _metadata(data: bytes | memoryview) -> dict[str, str]:
    metadata: dict[str, str] = _contents(data)[0].get("__metadata__") or {}
    if metadata.get("format") != _KIND:
        raise ArgumentError("it is not a weight that smalti.quant saved")
    if metadata.get("format_version") != str(_VERSION):
        raise ArgumentError(
            f"it has format version {metadata.get('format_version')}, and this release reads "
            f"{_VERSION}: upgrade Smalti"
        )
    return metadata


def _header(metadata: dict[str, str]) -> Header:
    fields = json.loads(metadata["weight"])
    stated = Format(*(fields.pop(name) for name in Format._fields))
    return Header(stated, tuple(fields.pop("shape")), **fields)


def _parse(metadata: dict[str, str], tensors: Tensors) -> tuple[Header, _core.Weight]:
    header = _header(metadata)
    stated = header.format
    # Before any memory is taken on the description's word.
    if "codes" not in tensors or math.prod(header.shape) > 16 * tensors["codes"].size:
        raise ArgumentError(f"it has too few codes for a weight of {header.shape}")
    weight = stated.empty(header.shape)
    if "order" in tensors:
        weight.order = list(range(header.shape[-1]))
    wanted = _tensors_of(weight, stated.scale_dtype)
    for name in sorted(wanted.keys() | tensors.keys()):
        found, needed = (
            f"{each[name].dtype} {each[name].shape}" if name in each else "nothing"
            for each in (tensors, wanted)
        )
        if found != needed:
            raise ArgumentError(f"its {name} are {found}, and its description calls for {needed}")
    for name in wanted.keys() & {"codes", "positions", "zeros"}:
        wanted[name][...] = tensors[name]
    scales = tensors["scales"]
    weight.scales[...] = (
        scales if scales.dtype.kind == "f" else code_values(stated.scale_dtype)[scales]
    )
    weight.factor = float(tensors["factor"][0])
    weight.order = tensors["order"].tolist() if "order" in tensors else []
    weight.check()
    if metadata["crc32"] != _checksum(metadata["weight"], tensors):
        raise ArgumentError("its contents do not match their checksum")
    return header, weight
