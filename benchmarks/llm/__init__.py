"""Whole language models: speed on a GPU and on a CPU, and quality against bit width."""
