"""The `baton` command: one file per subcommand."""
