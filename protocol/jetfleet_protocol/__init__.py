"""What the agent and the server agree on: messages, topics, signatures, transfers and model manifests."""
