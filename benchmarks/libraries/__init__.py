"""Smalti beside TileLang, on the kernels of the packages `tileops` and `tile-kernels`."""
