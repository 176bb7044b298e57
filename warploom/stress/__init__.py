"""Stress tests for any flash-style attention function. docs/stress.md describes them."""

from warploom.stress.report import Report
from warploom.stress.runner import run

__all__ = ["Report", "run"]
