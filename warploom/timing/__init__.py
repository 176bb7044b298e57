"""A cycle model on the emulator's trace. docs/cycle-model.md gives its method and its limits."""
