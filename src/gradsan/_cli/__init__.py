"""The `gradsan` command: one module for each subcommand."""
