"""Pure rules. Nothing here reads a file, a database or a clock."""
