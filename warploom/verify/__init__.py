"""`warploom verify`: proves the kernels on a GPU, and times them. docs/verify.md describes it."""
