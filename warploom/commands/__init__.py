"""The subcommands of `warploom`. Each has a docstring, `add_arguments(parser)` and `run(arguments)`."""
