"""Calibrates a folder's weights, by running its model in transformers."""

from __future__ import annotations

import contextlib

from smalti._errors import ArgumentError
from smalti._frameworks import require
from smalti._progress import shows
from smalti.llm._checkpoint import Checkpoint
from smalti.llm._folder import Folder, plain_name
from smalti.llm._weights import Recipe
from smalti.quant import QuantizedWeight


def calibrated(
    source: Checkpoint, recipe: Recipe, progress: bool | None
) -> dict[str, QuantizedWeight]:
    """The layers' matrices by their plain names, or none if the recipe has no calibration."""
    if recipe.calibration is None:
        return {}
    if not isinstance(source, Folder) or source.packing is not None:
        raise ArgumentError("only unquantised safetensors can be calibrated")
    torch = require("torch", "calibration")
    from smalti.torch import _calibration, _recipe

    def encode(text: str) -> list[int]:
        if tokenizer is None:
            raise ArgumentError("this model came without a tokenizer: calibrate it with token ids")
        return tokenizer.encode(text)

    tokenizer = source.tokenizer()
    # Few CPUs multiply 16 bits as fast as 32.
    dtype = "auto" if torch.cuda.is_available() else torch.float32
    transformers = require("transformers", "calibration")
    with contextlib.ExitStack() as undo:
        if not shows(progress) and transformers.logging.is_progress_bar_enabled():
            transformers.logging.disable_progress_bar()
            undo.callback(transformers.logging.enable_progress_bar)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            source.folder, dtype=dtype, use_safetensors=True, trust_remote_code=False
        )
    of_layers = _recipe.Recipe(recipe.dtype, recipe.group_size, {}, ["lm_head"], [], [])
    samples = _calibration.samples_of(recipe.calibration, encode, model)
    made = _calibration.calibrate(model, of_layers, samples, recipe.bits, progress)
    return {plain_name(name): weight for name, weight in made.items()}
