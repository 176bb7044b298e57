"""Hopper's kernels for large heads. `kernels/large` says what they compute."""
