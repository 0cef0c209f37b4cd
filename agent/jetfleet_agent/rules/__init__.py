"""Pure decisions: state in, steps out. Nothing here reads a file or a clock."""
