"""Measures and fits the estimate by which `ops.matmul` chooses its tiles on Hopper."""
