"""Settings, errors and wording that every other folder uses."""
