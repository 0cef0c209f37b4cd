"""Turning uploaded files into a model version. It runs in a child process, with limits on memory and time."""
