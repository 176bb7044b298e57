"""PyTorch ops: attention for the calls that no kernel takes, cumulative sums, padding and quantization."""
