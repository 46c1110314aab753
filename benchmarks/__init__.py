"""Smalti against the vendor libraries. Run `python -m benchmarks` in the repository's root."""
