"""Decode, count and report the answers of models."""
