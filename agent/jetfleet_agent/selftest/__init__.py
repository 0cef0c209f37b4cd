"""`jetfleet-agent selftest`: small models through the agent's own build, check and serving, with no server."""
