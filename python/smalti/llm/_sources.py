"""Finds a model's files, on the disk or on the Hugging Face hub."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from pathlib import Path

from smalti._errors import ArgumentError
from smalti._frameworks import require
from smalti._progress import shows
from smalti.llm._checkpoint import Checkpoint
from smalti.llm._folder import Folder
from smalti.llm._gguf import GgufFile, parts_of
from smalti.llm._text import TOKENIZER_FILES

#: What a model needs beside its weights. No pattern here matches a pickle or code.
COMPANIONS = ("config.json", "generation_config.json", *TOKENIZER_FILES)
_WEIGHTS = ("model*.safetensors", "model.safetensors.index.json", "*.quant.safetensors")
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:/(.+\.gguf))?")


def _download(name: str, progress: bool | None) -> Path:
    parts = _HUB_NAME.fullmatch(name)
    if parts is None or (name.endswith(".gguf") and name.count("/") < 2):
        raise ArgumentError("there is no such file or folder")
    hub = require("huggingface_hub", "loading a model by name")
    bars = require("huggingface_hub.utils", "loading a model by name")
    hides = not shows(progress) and not bars.are_progress_bars_disabled()
    try:
        if hides:
            bars.disable_progress_bars()
        if parts[2]:
            paths = [hub.hf_hub_download(parts[1], each) for each in parts_of(parts[2])]
            return Path(paths[0])
        patterns = [*COMPANIONS, *_WEIGHTS, "quantize_config.json"]
        return Path(hub.snapshot_download(parts[1], allow_patterns=patterns))
    except Exception as error:  # The hub's errors, and its HTTP library's, share no base.
        reason = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise ArgumentError(
            f"it is no file or folder, and the hub does not give it: {reason}"
        ) from error
    finally:
        if hides:
            bars.enable_progress_bars()


def open_checkpoint(
    source: str | os.PathLike[str], ignored: Collection[str], progress: bool | None
) -> Checkpoint:
    path = Path(source).expanduser()
    if not path.exists():
        if not isinstance(source, str):
            raise ArgumentError("there is no such file or folder")
        path = _download(source, progress)
    if path.is_dir():
        return Folder(path, ignored)
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ArgumentError("it is no GGUF file. For safetensors, give the model's folder")
    return GgufFile(path, ignored)
