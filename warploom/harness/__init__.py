"""What the tools and the benchmarks share: workloads, peers, clocks and children."""
