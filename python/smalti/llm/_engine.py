"""Turns sequences of tokens into steps of the network, and replays those that decode as graphs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from smalti import _core
from smalti._errors import Error
from smalti.llm._cache import Cache, pages_for
from smalti.llm._kernels import FIELDS, MOST_PICKS, PAGE, sampling
from smalti.llm._memory import host_spare_bytes, require_room
from smalti.llm._network import Network, Tables

#: On a GPU, a step's rows are a power of two up to this, and then a multiple.
_ROW_MULTIPLE = 256
#: The least room in a row of the page table. Each width has its own graphs.
_LEAST_PAGES = 16
#: One count of rows from each class for which a CPU's products have a kernel.
_CPU_ROWS = (1, 2, 4, 9, 25, 49)
#: A CPU's graph keeps every tensor of its step, and saves time that counts only with few rows.
_MOST_CPU_GRAPH_ROWS = 8


@dataclasses.dataclass(eq=False)
class Sequence:
    tokens: list[int]
    #: The most tokens that will be cached.
    limit: int
    #: Gives the seed of each draw. Greedy decoding has none.
    seeds: np.random.Generator | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    cached: int = 0
    pages: list[int] = dataclasses.field(default_factory=list)
    #: The step that chooses its next token, if that was started before the last token arrived.
    ahead: Step | None = None

    def draw(self) -> list[int]:
        """The columns of a pick, after its row."""
        seed = int(self.seeds.integers(1 << 31)) if self.seeds else 0
        return [seed, *np.array([self.temperature, self.top_p], np.float32).view(np.int32).tolist()]


#: A sequence, and how many of its tokens a step takes.
Work = list[tuple[Sequence, int]]


class Step(NamedTuple):
    """One that has been started."""

    #: The sequences for which it chooses a token, each with its pick.
    picks: dict[Sequence, int]
    is_decoding: bool
    #: Waits for the step, and gives the token of each pick.
    chosen: Callable[[], NDArray[np.int32]]


class Plan(NamedTuple):
    """A step's tables, end to end, so that one copy moves them."""

    words: NDArray[np.int32]
    #: Of the tokens, the picks, the sequences, and the pages in a sequence's row.
    counts: tuple[int, int, int, int]
    is_decoding: bool

    def tables(self, words: Any) -> Tables:
        tokens, picks, sequences, pages = self.counts
        sizes = tokens * FIELDS, picks * FIELDS, sequences * pages, sequences + 1, sequences
        parts = [words[a:b] for a, b in itertools.pairwise([0, *itertools.accumulate(sizes)])]
        rows = parts[0].reshape(tokens, FIELDS), parts[1].reshape(picks, FIELDS)
        return Tables(*rows, parts[2].reshape(sequences, pages), parts[3], parts[4])


class Engine:
    def __init__(self, network: Network, chunk: int, uses_graphs: bool) -> None:
        self.network, self.cache = network, Cache(network)
        self._device = device = network.device
        self._chunk = chunk
        # On a CPU, a graph holds only kernels, and so not the sums over processes.
        target = _core.imposed_target() or device.target
        is_all_kernels = target.startswith("cpu") and network.team.size == 1
        self._uses_graphs = uses_graphs and (device.torch is not None or is_all_kernels)
        self._graphs: dict[tuple[int, ...], tuple[Any, Any]] = {}
        self._last: Step | None = None
        self._lock = threading.RLock()
        model = network.architecture
        self._kernel = functools.partial(device.kernel, is_exact=True)
        self._sample = self._kernel(sampling.sample, model.vocabulary, model.logit_cap, outputs=0)

    def warm_up(self, show: Callable[[list[Any]], Iterator[Any]]) -> None:
        """Compiles each product, and attention, for every number of rows that a step can have."""
        network, device = self.network, self._device
        counts = {self._padded(rows) for rows in range(1, self._chunk + 1)}
        if not device.has_gpu_programs:
            counts = {min(rows, self._chunk) for rows in _CPU_ROWS}
        products = {each.kind: each for layer in network.layers for each in layer.steps()}
        cases: list[Any] = [(each, rows) for rows in sorted(counts) for each in products.values()]
        cases += [(network.head, rows) for rows in sorted(counts) if rows <= MOST_PICKS]
        inputs = {each.columns: device.zeros([max(counts), each.columns]) for each, _ in cases}

        def run(product: Any, rows: int) -> None:
            product(inputs[product.columns][:rows])

        def attend(layer: int, tokens: int, sequences: int, pages: int) -> None:
            kv, group, size = network.heads
            cache = device.zeros([1, kv, PAGE, size])
            words = np.zeros(sequences * (pages + 2) + 1, np.int32)
            tables = Plan(words, (0, 0, sequences, pages), False).tables(device.upload(words))
            network.attend(layer, device.zeros([tokens, kv * group, size]), (cache, cache), tables)

        # A layer with each window: for one sequence, short and long, and for many that decode.
        layers = {window: number for number, window in enumerate(network.architecture.windows)}
        lengths = {min(1 << bits, self._chunk) for bits in range(12)}
        widths = _LEAST_PAGES, min(pages_for(network.architecture.context), 1024)
        steps = [(tokens, 1, pages) for tokens in lengths for pages in widths]
        steps += [(many := min(MOST_PICKS, self._chunk), many, _LEAST_PAGES)]
        jobs: list[Any] = [(run, *case) for case in cases]
        jobs += [(attend, layer, *step) for layer in layers.values() for step in steps]
        with ThreadPoolExecutor(None if device.torch else 1) as compilers:
            for future in show([compilers.submit(*job) for job in jobs]):
                future.result()
        inputs.clear()
        device.return_memory()

    @contextlib.contextmanager
    def admitting(self, sequences: list[Sequence]) -> Iterator[Callable[[Sequence], None]]:
        """Gives a function that releases a sequence's pages before the others'."""
        live = set(sequences)

        def release(sequence: Sequence) -> None:
            with self._lock:
                live.remove(sequence)
                self.cache.release(sequence.pages, pages_for(sequence.limit))

        with self._lock:
            self._settle()
            self.cache.reserve(sum(pages_for(each.limit) for each in sequences), self._graphs.clear)
        try:
            yield release
        finally:
            for sequence in list(live):
                release(sequence)

    def advance(self, sequences: list[Sequence]) -> None:
        """Runs the tokens that are not yet cached, and appends one to each sequence."""
        step = sequences[0].ahead
        if step is None:
            for work in self._chunks(sequences, self._chunk):
                if step is not None:
                    self._finish(step, sequences)
                step = self._start(work, None)
        assert step is not None
        # A GPU starts on the next tokens while the host waits for these, and so is never idle.
        goes_on = all(each in step.picks and len(each.tokens) < each.limit for each in sequences)
        ahead = None
        with self._lock:
            if (
                self._device.has_gpu_programs
                and goes_on
                and step.is_decoding
                and step is self._last
            ):
                ahead = self._start([(each, 1) for each in sequences], step)
        for each in sequences:
            each.ahead = ahead
        self._finish(step, sequences)

    def _start(self, work: Work, after: Step | None) -> Step:
        """With `after`, the tokens are those that it chooses."""
        ending = [each for each, count in work if each.cached + count >= len(each.tokens)]
        with self._lock:
            if after is None:
                self._settle()
            plan = self._plan(work, picks_all=False, after=after)
            (self._replay if self._uses_graphs and plan.is_decoding else self._run)(plan)
            chosen = self._device.download_later(self.network.chosen)
            self._last = Step({each: n for n, each in enumerate(ending)}, plan.is_decoding, chosen)
            return self._last

    def _settle(self) -> None:
        """Waits for the last step, which another thread may have started on another stream."""
        if self._last is not None and self._last.picks:
            self._last.chosen()

    def _finish(self, step: Step, sequences: list[Sequence]) -> None:
        tokens = step.chosen().tolist() if step.picks else []
        for each in filter(step.picks.__contains__, sequences):
            if tokens[step.picks[each]] < 0:
                raise Error(
                    "the logits are not finite: the weights are damaged, or "
                    f"{self._device.dtype} has too small a range for this model"
                )
            each.tokens.append(tokens[step.picks[each]])

    def logits(self, sequences: list[Sequence]) -> NDArray[np.float32]:
        """Of every token, sequence after sequence."""
        model = self.network.architecture
        finish = self._kernel(sampling.finish_logits, model.vocabulary, model.logit_cap)
        shape = sum(len(each.tokens) for each in sequences), model.vocabulary
        require_room(
            "the logits", 4 * shape[0] * shape[1], host_spare_bytes(), "ask for fewer at once"
        )
        result = np.empty(shape, np.float32)
        done = 0
        for work in self._chunks(sequences, min(self._chunk, MOST_PICKS)):
            rows = sum(count for _, count in work)
            with self._lock:
                self._settle()
                plan = self._plan(work, picks_all=True)
                raw = self.network(plan.tables(self._device.upload(plan.words)), self.cache.layers)
                result[done : done + rows] = self._device.download(finish(raw))[:rows]
            done += rows
        return result

    @staticmethod
    def _chunks(sequences: list[Sequence], most: int) -> Iterator[Work]:
        """Each is to be planned before the next is asked for."""
        work: Work = []
        room = most
        for sequence, length in [(each, len(each.tokens) - each.cached) for each in sequences]:
            while length:
                count = min(length, room)
                work.append((sequence, count))
                length, room = length - count, room - count
                if room == 0 or len(work) == MOST_PICKS:
                    yield work
                    work, room = [], most
        if work:
            yield work

    def _padded(self, rows: int) -> int:
        if not self._device.has_gpu_programs or rows == 0:
            return rows
        multiple = min(1 << (rows - 1).bit_length(), _ROW_MULTIPLE)
        return -(-rows // multiple) * multiple

    def _plan(self, work: Work, picks_all: bool, after: Step | None = None) -> Plan:
        """Counts the work's tokens as cached."""
        tokens: list[list[int]] = []
        picks: list[list[int]] = []
        for sequence, count in work:
            start, first = sequence.cached, len(tokens)
            sequence.cached += count
            self.cache.extend(sequence.pages, sequence.cached)
            for at in range(start, sequence.cached):
                token = -1 - after.picks[sequence] if after else sequence.tokens[at]
                tokens.append([token, at, sequence.pages[at // PAGE] * PAGE + at % PAGE, 0])
            if picks_all:
                picks += [[row, 0, 0, 0] for row in range(first, len(tokens))]
            elif sequence.cached >= len(sequence.tokens):
                picks.append([len(tokens) - 1, *sequence.draw()])
        is_decoding = len(tokens) == len(work)
        tokens += [[0, 0, -1, 0]] * (self._padded(len(tokens)) - len(tokens))
        picks += [[0, 0, 0, 0]] * (self._padded(len(picks)) - len(picks))
        # Sequences that pad have no tokens, and tokens that pad have no sequence.
        sequences = len(tokens) if is_decoding else len(work)
        pages = max(_LEAST_PAGES, *(1 << (len(each.pages) - 1).bit_length() for each, _ in work))
        words = np.zeros(
            (len(tokens) + len(picks)) * FIELDS + sequences * (pages + 2) + 1, np.int32
        )
        plan = Plan(words, (len(tokens), len(picks), sequences, pages), is_decoding)
        tables = plan.tables(words)
        tables.tokens[...], tables.picks[...] = tokens, np.reshape(picks, (-1, FIELDS))
        for row, (sequence, count) in enumerate(work):
            tables.page_table[row, : len(sequence.pages)] = sequence.pages
            tables.query_starts[row + 1 :] += count
            tables.lengths[row] = sequence.cached
        return plan

    def _choose(self, tables: Tables) -> None:
        logits = self.network(tables, self.cache.layers)
        if logits is not None:
            self._sample(logits, tables.picks, self.network.chosen)

    def _run(self, plan: Plan) -> None:
        self._choose(plan.tables(self._device.upload(plan.words)))

    def _replay(self, plan: Plan) -> None:
        if self._device.torch:
            self._replay_on_gpu(plan)
        elif plan.counts[0] > _MOST_CPU_GRAPH_ROWS:
            self._run(plan)
        elif plan.counts in self._graphs:
            graph, words = self._graphs[plan.counts]
            words[...] = plan.words
            graph.replay()
        else:
            self._graphs.clear()  # Capturing costs no more than a plain step.
            words = self._device.upload(plan.words)
            graph = _core.CpuGraph(lambda: self._choose(plan.tables(words)))
            self._graphs[plan.counts] = graph, words

    def _replay_on_gpu(self, plan: Plan) -> None:
        torch: Any = self._device.torch
        with torch.cuda.device(self._device.name):
            if plan.counts in self._graphs:
                graph, words = self._graphs[plan.counts]
                words.copy_(torch.from_numpy(plan.words).pin_memory(), non_blocking=True)
                graph.replay()
                return
            words = self._device.upload(plan.words)
            self._choose(plan.tables(words))  # Loads each kernel, which a capture cannot.
            graph = torch.cuda.CUDAGraph()
            pool = next((known.pool() for known, _ in self._graphs.values()), None)
            with torch.cuda.graph(graph, pool, torch.cuda.Stream(), "thread_local"):
                self._choose(plan.tables(words))
            self._graphs[plan.counts] = graph, words
