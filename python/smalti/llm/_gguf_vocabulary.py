"""Builds a tokenizer from the vocabulary in a GGUF file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from smalti._errors import ArgumentError
from smalti._frameworks import require
from smalti.llm._config import Options
from smalti.llm._text import Tokenizer

_PREFIX = "tokenizer.ggml."
_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_SPACE = "▁"
#: How Llama 3 and Qwen2 cut text into words. They differ in the digits of a number.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
#: Chat models end a turn with one of these, which a file need not name as its end.
_TURN_ENDS = ("<|eot_id|>", "<|im_end|>", "<end_of_turn>")


def stops_of(fields: Mapping[str, Any]) -> frozenset[int]:
    tokens = fields.get(f"{_PREFIX}tokens", [])
    named = [fields.get(f"{_PREFIX}{kind}_token_id") for kind in ("eos", "eot", "eom")]
    ends = [tokens.index(text) for text in _TURN_ENDS if text in tokens]
    return frozenset(each for each in named + ends if each is not None)


def tokenizer_of(fields: Mapping[str, Any]) -> Tokenizer | None:
    own = {k.removeprefix(_PREFIX): v for k, v in fields.items() if k.startswith(_PREFIX)}
    if own.get("model", "none") in ("none", "no_vocab"):
        return None
    library = require("tokenizers", "reading text")
    options = Options(own, "the file's tokenizer")
    is_bytewise = options.one_of("model", ["gpt2", "llama"]) == "gpt2"
    tokens = options.take("tokens")
    try:
        inner = (_bytewise if is_bytewise else _by_pieces)(library, options, tokens)
        kinds = zip(tokens, options.take("token_type", []), strict=False)
        inner.add_tokens(
            [
                library.AddedToken(text, normalized=False, special=kind != _USER_DEFINED)
                for text, kind in kinds
                if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
            ]
        )
        specials = {
            f"{kind}_token": tokens[own[f"{kind}_token_id"]]
            for kind in ("bos", "eos")
            if f"{kind}_token_id" in own
        }
        if options.take("add_bos_token", not is_bytewise or own.get("pre") == "llama-bpe"):
            inner.post_processor = library.processors.TemplateProcessing(
                single=["first", "$A"],
                special_tokens=[
                    {"id": "first", "ids": [own["bos_token_id"]], "tokens": [specials["bos_token"]]}
                ],
            )
    except ArgumentError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        raise ArgumentError(f"its vocabulary is damaged ({error!r})") from None
    return Tokenizer(inner, fields.get("tokenizer.chat_template"), specials)


def _bytewise(library: Any, options: Options, tokens: Sequence[str]) -> Any:
    kind = options.one_of("pre", ["gpt-2", "llama-bpe", "qwen2", "smollm"])
    merges = [tuple(merge.split(" ")) for merge in options.take("merges")]
    numbers = {text: number for number, text in enumerate(tokens)}
    inner = library.Tokenizer(
        library.models.BPE(numbers, merges, ignore_merges=kind == "llama-bpe")
    )
    cutters = library.pre_tokenizers
    steps = [cutters.Digits(individual_digits=True)] if kind == "smollm" else []
    digits = {"llama-bpe": r"\p{N}{1,3}", "qwen2": r"\p{N}"}.get(kind)
    if digits:
        steps = [cutters.Split(library.Regex(_WORDS.replace("DIGITS", digits)), "isolated")]
    steps.append(cutters.ByteLevel(add_prefix_space=False, use_regex=digits is None))
    if kind == "qwen2":
        inner.normalizer = library.normalizers.NFC()
    inner.pre_tokenizer = cutters.Sequence(steps)
    inner.decoder = library.decoders.ByteLevel()
    return inner


def _by_pieces(library: Any, options: Options, tokens: Sequence[str]) -> Any:
    """SentencePiece joins the neighbours whose union has the highest score."""
    numbers = {text: number for number, text in enumerate(tokens)}
    scores = options.take("scores")
    merges = [
        (text[:cut], text[cut:])
        for text in sorted(numbers, key=lambda each: -scores[numbers[each]])
        for cut in range(1, len(text))
        if text[:cut] in numbers and text[cut:] in numbers
    ]
    unknown = tokens[options.take("unknown_token_id", 0)]
    inner = library.Tokenizer(
        library.models.BPE(numbers, merges, unk_token=unknown, byte_fallback=True)
    )
    edits, decoders = library.normalizers, library.decoders
    before = [edits.Replace(" ", _SPACE)]
    after = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if options.take("add_space_prefix", True):
        before.insert(0, edits.Prepend(_SPACE))
        after.append(decoders.Strip(" ", left=1))
    inner.normalizer, inner.decoder = edits.Sequence(before), decoders.Sequence(after)
    return inner
