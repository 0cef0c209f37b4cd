"""The server process, which puts the other folders together."""
