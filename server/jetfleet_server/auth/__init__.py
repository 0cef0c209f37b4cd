"""Operators, their roles and the audit log."""
