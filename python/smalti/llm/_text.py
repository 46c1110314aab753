"""Between text and tokens: chat templates, and text that arrives a token at a time."""

from __future__ import annotations

import datetime
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from smalti._errors import ArgumentError
from smalti._frameworks import require

Messages = Sequence[Mapping[str, Any]]

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


def _refuse(message: str) -> NoReturn:
    raise ArgumentError(f"the chat template refuses these messages: {message}")


class Tokenizer:
    def __init__(self, inner: Any, template: str | None, specials: Mapping[str, str]) -> None:
        inner.no_truncation()
        inner.no_padding()
        self._inner = inner
        self._template = template
        self._specials = specials

    def encode(self, prompt: str | Messages) -> list[int]:
        is_text = isinstance(prompt, str)
        text = prompt if isinstance(prompt, str) else self._render(prompt)
        return list(self._inner.encode(text, add_special_tokens=is_text).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._inner.decode(list(tokens), skip_special_tokens=True))

    def pieces(self, before: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text that each token adds. Bytes wait until their character is whole."""
        # A decoder may drop the space at the start of a text, so it is given some context.
        window = list(before[-4:])
        known = len(window)
        shown = text = self.decode(window)
        for token in tokens:
            window.append(token)
            text = self.decode(window)
            if len(text) > len(shown) and not text.endswith(_INCOMPLETE):
                yield text[len(shown) :]
                window = window[known:]
                known, shown = len(window), self.decode(window)
                text = shown
        if text[len(shown) :]:
            yield text[len(shown) :]

    def _render(self, messages: Messages) -> str:
        """Ends where the assistant's answer starts. A template is untrusted, and so sandboxed."""
        if not self._template:
            raise ArgumentError("this model has no chat template: give it plain text")
        jinja = require("jinja2", "a chat template")
        environment = require("jinja2.sandbox", "a chat template").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda x, **how: json.dumps(x, ensure_ascii=False, **how)
        try:
            return str(
                environment.from_string(self._template).render(
                    messages=messages,
                    add_generation_prompt=True,
                    tools=None,
                    raise_exception=_refuse,
                    strftime_now=datetime.datetime.now().strftime,
                    **self._specials,
                )
            )
        except (jinja.TemplateError, TypeError) as error:
            raise ArgumentError(f"the chat template fails on these messages: {error}") from None
