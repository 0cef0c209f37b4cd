"""The control server, and the operator's command line."""
