"""Quantises a model once, into a folder."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from smalti._errors import ArgumentError
from smalti._frameworks import require
from smalti._progress import progress_of
from smalti.llm._calibration import calibrated
from smalti.llm._checkpoint import about
from smalti.llm._folder import OF_ONE_EXPERT, WEIGHTS, Folder, gate_and_up_rows
from smalti.llm._sources import COMPANIONS, open_checkpoint
from smalti.llm._weights import Recipe
from smalti.quant import _files
from smalti.quant._codes import type_name
from smalti.quant._formats import check_types


def convert(
    name_or_path: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    quantize: Any = None,
    *,
    group_size: int | str | None = None,
    quantize_head: Any = "int8",
    calibration: Any = None,
    bits: float | None = None,
    ignore_options: Collection[str] = (),
    progress: bool | None = None,
) -> dict[str, float]:
    """Writes a new folder that `load` and transformers read. Gives each weight's relative error."""
    check_types(quantize, calibration, bits)
    recipe = Recipe(quantize, group_size, quantize_head, calibration, bits)
    folder = Path(destination).expanduser()
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise ArgumentError(f"{folder} exists already")
    with about(f"{os.fspath(name_or_path)} cannot be quantised"):
        source = open_checkpoint(name_or_path, ignore_options, progress)
        if not isinstance(source, Folder) or source.packing is not None:
            raise ArgumentError("only unquantised safetensors can be")
        folder.parent.mkdir(parents=True, exist_ok=True)
        # The folder appears whole, or not at all.
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, "model")
            draft.mkdir()
            errors = _write(source, draft, recipe, progress)
            draft.replace(folder)
    return errors


def _matrices(source: Folder, role: str, layer: int | None) -> dict[str, Any]:
    """By the name of the tensor that each becomes."""
    model, name = source.architecture, source.name_of(role, layer)
    if role != "experts" or layer is None:
        own = "embedding" if role == "head" and model.ties_head else role
        return {f"{name}.weight": source.weight(own, layer)}
    gates, ups, downs = (np.stack(each) for each in zip(*source.find_experts(layer), strict=True))
    both = np.empty((len(gates), 2 * gates.shape[1], model.width), gates.dtype)
    for rows, part in zip(gate_and_up_rows(model), (gates, ups), strict=True):
        both[:, rows] = part
    return {f"{name}.gate_up_proj": both, f"{name}.down_proj": downs}


def _write(source: Folder, folder: Path, recipe: Recipe, progress: bool | None) -> dict[str, float]:
    model, config = source.architecture, dict(source.config)
    wanted: list[tuple[str, int | None]] = []
    for layer in range(len(model.windows)):
        roles = ["qkv"] if model.is_gpt2 else ["q", "k", "v"]
        plain = ["up", "down"] if model.is_gpt2 else ["gate", "up", "down"]
        roles += ["out", *(["experts"] if model.mixture_of(layer) else plain)]
        wanted += [(role, layer) for role in roles]
    if recipe.head_dtype is not None:
        wanted.append(("head", None))
        config["tie_word_embeddings"] = False
        if "text_config" in config:
            config["text_config"] = {**config["text_config"], "tie_word_embeddings": False}
    files, errors, ready = {}, {}, calibrated(source, recipe, progress)
    for role, number in progress_of(wanted, "Quantising", progress):
        for name, matrix in _matrices(source, role, number).items():
            with about(subject := name.removesuffix(".weight")):
                packed: Any = ready.pop(name, None) or recipe.apply(role, matrix)
            is_transposed = (
                model.is_gpt_oss if role == "experts" else model.is_gpt2 and role != "head"
            )
            data = _files.encode(packed._header, packed._weight, is_transposed)
            files[name], errors[subject] = np.frombuffer(data, np.uint8), packed.error
    # The folder has the layout of transformers' own modules, in which the experts are stacked.
    names = {
        name: key.replace(".block_sparse_moe.", ".mlp.")
        for name, key in source.tensors.names.items()
        if not OF_ONE_EXPERT.search(name)
    }
    tensors = {**{name: source.tensors.find(name) for name in names.keys() - files.keys()}, **files}
    names |= {name: f"model.{name}" for name in files if ".experts." in name}
    require("safetensors.numpy", "saving a model").save_file(
        {names.get(name, name): each for name, each in tensors.items()},
        folder / WEIGHTS,
        {"format": "pt"},
    )
    for name in COMPANIONS:
        if (source.folder / name).is_file():
            shutil.copyfile(source.folder / name, folder / name)
    dtype = recipe.dtype or _files.MIXED_TYPE
    stated = {
        "quant_method": "smalti",
        "format_version": _files.FOLDER_VERSION,
        "dtype": dtype if isinstance(dtype, str) else type_name(dtype),
        "group_size": recipe.group_size and np.asarray(recipe.group_size).item(),
        "skip": ["lm_head"] if recipe.head_dtype is None else [],
    }
    (folder / "config.json").write_text(
        json.dumps({**config, "quantization_config": stated}, indent=1)
    )
    return errors
