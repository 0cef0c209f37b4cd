"""Sending model files, patches and timing caches to devices."""
