"""The fleet's health: history, alerts, webhooks and metrics."""
