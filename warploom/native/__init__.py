"""Compiled code as files: what the compiler makes, how it is linked, and what can be read from it."""
