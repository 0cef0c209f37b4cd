"""Finding, starting and talking to the runtime, which lives under another interpreter."""
