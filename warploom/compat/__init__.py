"""Other libraries' interfaces over warploom: `fa2`, `fa3`, `fa4` and `fbgemm`. See docs/drop-in.md."""
