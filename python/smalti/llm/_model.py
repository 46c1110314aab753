"""A loaded model."""

from __future__ import annotations

import math
import numbers
import secrets
from collections.abc import Collection, Iterator, Mapping
from collections.abc import Sequence as Listed
from typing import Any

import numpy as np

from smalti._errors import ArgumentError
from smalti._frameworks import on_host
from smalti.llm._engine import Engine, Sequence
from smalti.llm._text import Messages, Tokenizer

_LEAST_TEMPERATURE = 1e-5


def _is_text(prompt: Any) -> bool:
    """Or a chat."""
    if isinstance(prompt, (list, tuple)):
        return bool(prompt) and isinstance(prompt[0], Mapping)
    return isinstance(prompt, str)


def _is_batch(prompt: Any) -> bool:
    if isinstance(prompt, (list, tuple)):
        first = prompt[0] if prompt else None
        return isinstance(first, (str, list, tuple)) or getattr(first, "ndim", 0) > 0
    return getattr(prompt, "ndim", 0) == 2


class Model:
    """What `load` gives.

    A prompt is a string, a chat (a list of messages with a "role" and a "content") or token ids.
    """

    __module__ = "smalti.llm"

    def __init__(self, engine: Engine, tokenizer: Tokenizer | None, stops: frozenset[int]) -> None:
        self._engine = engine
        self._architecture = engine.network.architecture
        self._known_tokenizer = tokenizer
        self._stops = stops

    @property
    def device(self) -> str:
        return self._engine.network.device.name

    @property
    def dtype(self) -> str:
        """Of the activations, the cache and any weight that is not quantised."""
        return self._engine.network.device.dtype

    @property
    def context_length(self) -> int:
        return self._architecture.context

    @property
    def nbytes(self) -> int:
        """Of the weights on this process's device."""
        return self._engine.network.nbytes

    @property
    def cache_nbytes(self) -> int:
        """Of the cache's pool, which keeps the greatest size that was needed."""
        return self._engine.cache.nbytes

    def encode(self, prompt: str | Messages) -> list[int]:
        """The tokens of a text, or of a chat up to where the assistant's answer starts."""
        return self._tokenizer.encode(prompt)

    def decode(self, token_ids: Listed[int]) -> str:
        """Leaves out special tokens."""
        return self._tokenizer.decode(self._ids(token_ids))

    def logits(self, token_ids: Any) -> Any:
        """A float32 array of (tokens, vocabulary).

        A batch gives (prompts, tokens, vocabulary), or a list of arrays if its lengths differ.
        """
        prompts = token_ids if _is_batch(token_ids) else [token_ids]
        sequences = [self._sequence(prompt, 1) for prompt in prompts]
        with self._engine.admitting(sequences):
            rows = self._engine.logits(sequences)
        lengths = [len(each.tokens) for each in sequences]
        if not _is_batch(token_ids):
            return rows
        if len(set(lengths)) == 1:
            return rows.reshape(len(lengths), lengths[0], -1)
        return np.split(rows, np.cumsum(lengths[:-1]))

    def generate(
        self,
        prompt: Any,
        max_new_tokens: int = 128,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_tokens: Collection[int] | None = None,
    ) -> Any:
        """What follows the prompt: text for text or a chat, and ids for ids.

        A list of prompts runs as a batch, and gives a list. A temperature of 0 is greedy.
        """
        prompts = list(prompt) if _is_batch(prompt) else [prompt]
        sequences = self._sequences(prompts, max_new_tokens, temperature, top_p, seed)
        given = [list(each.tokens) for each in sequences]
        made: dict[Sequence, list[int]] = {each: [] for each in sequences}
        for sequence, token in self._run(sequences, stop_tokens):
            made[sequence].append(token)
        results = [
            "".join(self._tokenizer.pieces(before, tokens)) if _is_text(each) else tokens
            for each, before, tokens in zip(prompts, given, made.values(), strict=True)
        ]
        return results if _is_batch(prompt) else results[0]

    def stream(
        self,
        prompt: Any,
        max_new_tokens: int = 128,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_tokens: Collection[int] | None = None,
    ) -> Iterator[Any]:
        """What `generate` gives for one prompt, a piece of text or an id at a time."""
        if _is_batch(prompt):
            raise ArgumentError("stream takes one prompt: give a batch to generate")
        sequences = self._sequences([prompt], max_new_tokens, temperature, top_p, seed)
        before = list(sequences[0].tokens)
        tokens = (token for _, token in self._run(sequences, stop_tokens))
        return self._tokenizer.pieces(before, tokens) if _is_text(prompt) else tokens

    def __repr__(self) -> str:
        model = self._architecture
        return (
            f"<smalti.llm.Model {model.family}, {len(model.windows)} layers of {model.width}, "
            f"{self.nbytes / 1e6:.0f} MB, {self.dtype} on {self.device}>"
        )

    @property
    def _tokenizer(self) -> Tokenizer:
        if self._known_tokenizer is None:
            raise ArgumentError("this model came without a tokenizer: give it token ids")
        return self._known_tokenizer

    def _ids(self, given: Any) -> list[int]:
        try:
            ids = on_host(given)
        except (ArgumentError, ValueError):
            ids = np.array(None)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise ArgumentError("a prompt is a string, a list of messages or a list of token ids")
        if ids.size and not 0 <= ids.min() <= ids.max() < self._architecture.vocabulary:
            raise ArgumentError(f"token ids are from 0 to {self._architecture.vocabulary - 1}")
        return list(ids.tolist())

    def _sequence(self, prompt: Any, new_tokens: int) -> Sequence:
        tokens = self._ids(self.encode(prompt) if _is_text(prompt) else prompt)
        if not tokens:
            raise ArgumentError("a prompt needs at least one token")
        limit = len(tokens) + new_tokens - 1  # The last new token is not run.
        if limit > self.context_length:
            more = f" and {new_tokens} new ones" if new_tokens > 1 else ""
            raise ArgumentError(
                f"{len(tokens)} tokens{more} do not fit the context of {self.context_length}"
            )
        return Sequence(tokens, limit)

    def _sequences(
        self, prompts: list[Any], new_tokens: Any, temperature: Any, top_p: Any, seed: Any
    ) -> list[Sequence]:
        if not isinstance(new_tokens, numbers.Integral) or int(new_tokens) < 0:
            raise ArgumentError(f"max_new_tokens is a count, not {new_tokens!r}")
        if not isinstance(temperature, numbers.Real) or not 0 <= float(temperature) < math.inf:
            raise ArgumentError(f"the temperature is 0 or more, not {temperature!r}")
        if not isinstance(top_p, numbers.Real) or not 0 < float(top_p) <= 1:
            raise ArgumentError(f"top_p is above 0 and at most 1, not {top_p!r}")
        if temperature == 0 and top_p != 1:
            raise ArgumentError("top_p needs a temperature above 0")
        if seed is not None and (not isinstance(seed, numbers.Integral) or int(seed) < 0):
            raise ArgumentError(f"the seed is a whole number from 0 on, not {seed!r}")
        sequences = [self._sequence(prompt, int(new_tokens)) for prompt in prompts]
        if temperature == 0:
            return sequences
        seed = self._engine.network.team.agree_on(secrets.randbits(62)) if seed is None else seed
        for number, each in enumerate(sequences):
            each.seeds = np.random.default_rng([int(seed), number])
            each.temperature, each.top_p = max(float(temperature), _LEAST_TEMPERATURE), float(top_p)
        return sequences

    def _run(
        self, sequences: list[Sequence], stop_tokens: Collection[int] | None
    ) -> Iterator[tuple[Sequence, int]]:
        stops = self._stops if stop_tokens is None else frozenset(self._ids(list(stop_tokens)))
        live = [each for each in sequences if each.limit >= len(each.tokens)]
        with self._engine.admitting(live) as release:
            while live:
                self._engine.advance(live)
                for each in list(live):
                    if each.tokens[-1] not in stops:
                        yield each, each.tokens[-1]
                    if each.tokens[-1] in stops or len(each.tokens) > each.limit:
                        release(each)
                        live.remove(each)
