"""Other libraries' interfaces over warploom. docs/drop-in.md lists them."""

from warploom.compat._install import install

__all__ = ["install"]
