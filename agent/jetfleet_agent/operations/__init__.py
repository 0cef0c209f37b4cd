"""The unprivileged agent's side of actions and upgrades."""
