"""Settings and errors that every other folder uses."""
