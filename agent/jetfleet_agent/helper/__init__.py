"""The root helper, which runs actions and upgrades. It acts only on the signed document and root's agent.toml."""
