"""`quantize` and `generate`: weights and language models."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from smalti import quant
from smalti._cli._command import Commands, Options, Result, command, positive
from smalti._errors import ArgumentError
from smalti._figures import with_prefix

_MODEL = "a name on the Hugging Face hub, or a folder"


def _group_size(text: str) -> int | str:
    return int(text) if text.isdigit() else text


def _quantize(options: Options) -> Result:
    """Quantise a language model into a new folder, or one .npy matrix into a file.

    `smalti generate` and smalti.llm.load read the folder, and smalti.quant.load the file. Both
    serve every device.

      smalti quantize HuggingFaceTB/SmolLM2-135M-Instruct smollm-4bit --type uint4
      smalti quantize HuggingFaceTB/SmolLM2-135M-Instruct small --bits 3.5 --calibration book.txt
    """
    destination = Path(options.destination).expanduser()
    dtype = options.type or ("uint4" if options.bits is None else None)
    if options.source.endswith(".npy"):
        if options.calibration or options.bits is not None:
            raise ArgumentError("--calibration and --bits are for a language model")
        if destination.exists():
            raise ArgumentError(f"{destination} exists already")
        weight = quant.quantize(np.load(options.source), dtype, options.group_size)
        weight.save(destination)
        errors = {options.source: weight.error}
    else:
        from smalti import llm
        from smalti.llm._options import read_text

        texts = [read_text(Path(each).expanduser()) for each in options.calibration] or None
        errors = llm.convert(
            options.source,
            destination,
            dtype,
            group_size=options.group_size,
            calibration=texts,
            bits=options.bits,
        )
    size = sum(
        each.stat().st_size for each in [destination, *destination.glob("*")] if each.is_file()
    )
    worst = max(errors, key=errors.__getitem__)
    return Result(
        f"wrote {destination}: {with_prefix(size, 'B')}. The largest relative error is "
        f"{errors[worst]:.3g}, in {worst}.",
        {"destination": destination, "bytes": size, "errors": errors},
    )


def _generate(options: Options) -> Result:
    """Continue a prompt with a language model.

    The text goes to standard output as it comes, and the speed to standard error.

      smalti generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" --chat -q uint4
    """
    from smalti import llm

    model = llm.load(
        options.model, options.quantize, group_size=options.group_size, device=options.device
    )
    text = sys.stdin.read() if options.prompt == "-" else options.prompt
    prompt = model.encode([{"role": "user", "content": text}] if options.chat else text)
    sampling = {name: getattr(options, name) for name in ("temperature", "top_p", "seed")}
    tokens: list[int] = []
    times = [time.perf_counter()]

    def timed() -> Iterator[int]:
        for token in model.stream(prompt, options.max_new_tokens, **sampling):
            tokens.append(token)
            times.append(time.perf_counter())
            yield token

    pieces = []
    for piece in model._tokenizer.pieces(prompt, timed()):
        pieces.append(piece)
        if not options.json:
            print(piece, end="", flush=True)
    first = times[1] - times[0] if tokens else None
    # The first two tokens wait for their kernels to compile.
    rate = (len(tokens) - 2) / (times[-1] - times[2]) if len(tokens) > 2 else None
    if not options.json:
        print()
        speed = f", then {rate:.1f} a second" if rate else ""
        after = f": the first after {first:.2f} s{speed}" if first else ""
        print(f"{len(tokens)} tokens on {model.device}{after}", file=sys.stderr)
    return Result(
        "",
        {
            "text": "".join(pieces),
            "tokens": tokens,
            "prompt_tokens": len(prompt),
            "device": model.device,
            "first_token_seconds": first,
            "tokens_per_second": rate,
        },
    )


def register(commands: Commands) -> None:
    group = "the weights that share a scale: a number, channel or tensor"
    parser = command(commands, "quantize", _quantize)
    parser.add_argument("source", help=f"{_MODEL}; or an (out, in) matrix in a .npy file")
    parser.add_argument("destination", help="the folder or file to make")
    parser.add_argument("--type", help="uint3, int8, nf4, float6_e3m2...; default: uint4")
    parser.add_argument(
        "--calibration",
        action="append",
        default=[],
        metavar="FILE",
        help="typical text, to round for; may be repeated",
    )
    parser.add_argument(
        "--bits",
        type=float,
        help="with --calibration: choose each matrix's type, within this average",
    )
    parser.add_argument("--group-size", type=_group_size, help=group)

    parser = command(commands, "generate", _generate)
    parser.add_argument("model", help=f"{_MODEL}, or a GGUF file")
    parser.add_argument("prompt", help="the text; - reads standard input")
    parser.add_argument(
        "-n", "--max-new-tokens", type=positive, default=128, help="default: %(default)s"
    )
    parser.add_argument("--chat", action="store_true", help="put the prompt in the chat template")
    parser.add_argument("-q", "--quantize", metavar="TYPE", help="quantise it while loading")
    parser.add_argument("--group-size", type=_group_size, help=group)
    parser.add_argument("--device", help="cpu, cuda or cuda:1; by default a GPU if there is one")
    parser.add_argument("--temperature", type=float, default=0.0, help="0, the default, is greedy")
    parser.add_argument(
        "--top-p", type=float, default=1.0, help="sample from this share of the mass"
    )
    parser.add_argument("--seed", type=int, help="makes sampling repeatable")
