"""Rollouts, pins and rebuilds: all that decides which version a device is assigned."""
