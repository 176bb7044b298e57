"""A cycle model on the emulator's trace. docs/performance.md gives its method and its limits."""
