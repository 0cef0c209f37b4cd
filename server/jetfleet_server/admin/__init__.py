"""Backing up, restoring and moving a server."""
