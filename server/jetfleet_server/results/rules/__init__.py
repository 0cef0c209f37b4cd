"""Pure decisions about results."""
