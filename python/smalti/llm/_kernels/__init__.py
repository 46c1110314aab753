"""The tile programs of a decoder, apart from its matrix products.

A step describes its work in tables of int32, with the columns below. Only the numbers of their rows
are dynamic, so no length compiles a kernel again.
"""

from typing import NamedTuple

#: The tokens in a page of the cache.
PAGE = 64
#: Of each table.
FIELDS = 4
#: The most rows of logits in a step.
MOST_PICKS = 256
#: A row for each token. A slot is a place in the cache, or -1 for a row that only pads. A token
#: of -1 - n is the one that the step before chose for its pick n.
TOKEN, POSITION, SLOT = range(3)
#: A row for each token whose logits are wanted. The last two are the bits of a float32.
ROW, SEED, TEMPERATURE, TOP_P = range(4)


class Place(NamedTuple):
    """Where one of several joined results lies in the rows of a tensor."""

    pitch: int
    start: int


def threads_for(elements: int) -> int:
    """Eight elements for each, where a block has that many."""
    return min(max(1 << (-(-elements // 8) - 1).bit_length(), 32), 1024)
