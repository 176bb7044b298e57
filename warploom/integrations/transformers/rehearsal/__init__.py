"""Finds the attention calls of a transformers model from its configuration, by running it without weights."""
