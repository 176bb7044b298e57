"""A cycle model on the emulator's trace. All that it says is modelled: docs/performance.md gives its limits."""
