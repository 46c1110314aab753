"""Random numbers: Philox 4×32-10, with the streams that cuRAND gives a seed and a sequence.

A thread's draws follow its own stream. The iterations of a T.Parallel loop may run on any thread,
so they are dealt to the streams by their indices, and every target gives the same numbers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from smalti._errors import refusal
from smalti.language import _launch, _math
from smalti.language._allocate import alloc_local, alloc_shared, alloc_var
from smalti.language._buffers import Buffer
from smalti.language._trace import Block, builder, current
from smalti.language._values import Value, cast, is_integer, node_of, store

_PHILOX = "curandStatePhilox4_32_10_t"
_GENERATORS = (_PHILOX, "curandStateMRG32k3a_t", "curandStateXORWOW_t")
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROUNDS = 10
#: Draws that cannot share a counter take parts of the stream that lie this many numbers apart.
_PART = 1 << 50
#: The numbers that one evaluation gives.
_WORDS = 4


def _named(value: Any, dtype: str) -> Value:
    return Value(builder().let("random", cast(value, dtype)._node))


def _halves(value: Any) -> list[Value]:
    wide = _named(value, "uint64")
    return [_named(wide, "uint32"), _named(wide >> 32, "uint32")]


def _product(word: Value, multiplier: int) -> list[Value]:
    """Its low and its high half, in the forms that a GPU has instructions for."""
    low, wide = word * cast(multiplier, "uint32"), cast(word, "uint64") * multiplier
    return [_named(low, "uint32"), _named(wide >> 32, "uint32")]


def _philox(seed: Any, sequence: Any, count: Any) -> list[Value]:
    """The numbers at positions `4 * count` to `4 * count + 3` of a stream."""
    key, words = _halves(seed), _halves(count) + _halves(sequence)
    for _ in range(_ROUNDS):
        (low0, high0), (low1, high1) = (
            _product(word, multiplier)
            for word, multiplier in zip(words[::2], _MULTIPLIERS, strict=True)
        )
        mixed = high1 ^ words[1] ^ key[0], low1, high0 ^ words[3] ^ key[1], low0
        words = [_named(each, "uint32") for each in mixed]
        key = [
            _named(each + cast(step, "uint32"), "uint32")
            for each, step in zip(key, _KEY_STEPS, strict=True)
        ]
    return words


def _word_at(words: Sequence[Value], position: Value) -> Value:
    is_odd, choose = (position & 1) != 0, _math.if_then_else
    pairs = choose(is_odd, words[3], words[2]), choose(is_odd, words[1], words[0])
    return _named(choose((position & 2) != 0, *pairs), "uint32")


def _parallel_nest() -> list[Block]:
    """The outermost T.Parallel loop that is open, and the loops inside it."""
    loops = [each for each in current().blocks if each.is_loop]
    return next((loops[depth:] for depth, each in enumerate(loops) if each.is_parallel), [])


class _Streams:
    """The state of a block's threads, or else of one iteration of a T.Parallel loop."""

    def __init__(self) -> None:
        self.nest = _parallel_nest()
        self._seed, self._sequence, self._position, self._cached, self._dealt = (
            Value(alloc_var("uint64")._node) for _ in range(5)
        )
        self._words = alloc_local(4, "uint32")
        threads = math.prod(_launch.get_thread_extents())
        self._starts: Buffer | None = None if self.nest else alloc_shared((3, threads), "uint64")
        self._parts = 0
        self._own_part: int | None = None
        #: The blocks that were open at the last start, and its constant arguments.
        self._started_in: list[Block] = []
        self._constants: dict[int, Any] = {}

    def start(self, seed: Any, sequence: Any, offset: Any) -> None:
        values = [_named(each, "uint64") for each in (seed, sequence, offset)]
        for row, variable in enumerate((self._seed, self._sequence, self._position)):
            store(variable, values[row])
            if self._starts is not None:
                self._starts[row, _launch.flat_thread()] = values[row]
        store(self._cached, -1)
        self._started_in = list(current().blocks)
        self._constants = {
            row: each for row, each in enumerate((seed, sequence, offset)) if is_integer(each)
        }
        if self._starts is not None:
            store(self._dealt, 0)

    def _new_part(self) -> int:
        self._parts += 1
        return (self._parts - 1) * _PART

    def draw(self) -> Value:
        nest = _parallel_nest()
        return self._dealt_number(nest) if nest and not self.nest else self._own_number()

    def _own_number(self) -> Value:
        if self._own_part is None:
            self._own_part = self._new_part()
        position = _named(self._position + self._own_part, "uint64")
        builder().begin_if(node_of(position >> 2 != self._cached))
        for index, word in enumerate(_philox(self._seed, self._sequence, position >> 2)):
            self._words[index] = word
        store(self._cached, position >> 2)
        builder().end()
        store(self._position, self._position + 1)
        return _word_at([self._words[index] for index in range(4)], position)

    def _dealt_number(self, nest: list[Block]) -> Value:
        point, points = cast(0, "int64"), cast(1, "int64")
        for loop in nest:
            counters = loop.counters()
            if counters is None or not (loop is nest[0] or all(is_integer(n) for _, n in counters)):
                raise refusal(
                    "a random number is drawn inside T.Parallel, in a loop of varying length",
                    "Call T.rng_init inside the T.Parallel loop, with its index as the sequence.",
                )
            for index, extent in counters:
                point, points = point * extent + index, points * extent
        first, threads = builder().threads
        if isinstance(count := node_of(points).value, int) and count < _WORDS * threads:
            seed, sequence, offset = self._start_of(first + point % threads, nest)
            skipped = self._new_part() + point // threads
            position = _named(offset + self._dealt + skipped, "uint64")
            used = _math.ceildiv(points, threads)
            number = _word_at(_philox(seed, sequence, position >> 2), position)
        else:  # Neighbours share one evaluation.
            run = point // _WORDS
            seed, sequence, offset = self._start_of(first + run % threads, nest)
            skipped = self._new_part() // _WORDS + run // threads
            counter = ((offset + self._dealt + (_WORDS - 1)) >> 2) + cast(skipped, "uint64")
            used = (_math.ceildiv(points, _WORDS * threads) + 1) * _WORDS
            number = _word_at(_philox(seed, sequence, counter), point % _WORDS)
        nest[0].afterwards.append(lambda: store(self._dealt, self._dealt + used))
        return number

    def _start_of(self, thread: Value, nest: list[Block]) -> list[Value]:
        """Its seed, sequence and offset. Constants hold unless another start may come between."""
        assert self._starts is not None
        around = [each for each in current().blocks if each.is_loop and each not in nest]
        holds = self._started_in[-1].is_open and all(each in self._started_in for each in around)
        return [
            cast(self._constants[row], "uint64")
            if holds and row in self._constants
            else self._starts[row, thread]
            for row in range(3)
        ]


def _usable_streams() -> _Streams | None:
    found = (each for each in reversed(_launch.open_kernel()._streams))
    return next((each for each in found if not each.nest or each.nest[0].is_open), None)


def rng_init(seed: Any, seq: Any = None, off: Any = 0, generator: str = _PHILOX) -> None:
    """Starts the thread at number `off` of stream `seq`: by default, its index along x."""
    if generator not in _GENERATORS:
        raise refusal(f"there is no generator {generator!r}", f"Use {_PHILOX}.")
    if generator != _PHILOX:
        builder().note(f"the numbers come from Philox, and are not those of {generator}", True)
    if seq is None:
        block = cast(_launch.get_block_binding(), "int64")
        seq = block * _launch.get_thread_extent() + _launch.get_thread_binding()
    streams = _usable_streams()
    if streams is None or streams.nest[:1] != _parallel_nest()[:1]:
        streams = _Streams()
        _launch.open_kernel()._streams.append(streams)
    streams.start(seed, seq, off)


def rng_rand() -> Value:
    """The next uint32."""
    streams = _usable_streams()
    if streams is None:
        raise refusal("a random number is drawn before T.rng_init", "Call T.rng_init(seed) first.")
    return streams.draw()


def _uniform(bits: int) -> Value:
    if bits == 32:
        return _named(cast(rng_rand(), "float32") * 2.0**-32 + 2.0**-33, "float32")
    whole = cast(rng_rand(), "uint64") ^ cast(rng_rand(), "uint64") << 21
    return _named(cast(whole, "float64") * 2.0**-53 + 2.0**-54, "float64")


def rng_rand_float(bit: int = 32, dist: str = "uniform") -> Value:
    """A float of `bit` bits: uniform above 0 and up to 1, or standard normal."""
    if bit not in (32, 64) or dist not in ("uniform", "normal"):
        raise refusal('T.rng_rand_float takes 32 or 64 bits, and "uniform" or "normal"')
    if dist == "uniform":
        return _uniform(bit)
    radius = _math.sqrt(_math.max(-2 * _math.log(_uniform(bit)), 0))
    return _named(radius * _math.sin(_uniform(bit) * math.tau), f"float{bit}")
