"""Language models that run on Smalti's kernels alone. docs/llm.md is the manual."""

from smalti.llm._convert import convert
from smalti.llm._load import load
from smalti.llm._model import Model

__all__ = ["Model", "convert", "load"]
