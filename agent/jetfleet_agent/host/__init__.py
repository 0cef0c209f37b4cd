"""What the agent can tell about the machine that it runs on."""
