"""Models run on a schedule, with no application."""
