"""The cases, one module for each kind of check. Each module has `cases(settings)` or `CASES`."""
