"""The root helper, which runs actions and upgrades. It believes nothing that the agent's user can write."""
