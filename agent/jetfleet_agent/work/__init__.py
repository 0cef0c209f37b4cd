"""Executors of the planner's steps. Each is safe to repeat and to interrupt."""
