"""One page of HTML about a kernel. Text becomes markup only through `_markup`, which escapes it."""

from smalti._report._page import page_of

__all__ = ["page_of"]
