"""Searches for the best tiles, by timing them on a GPU or by the cycle model."""
