"""The bodies of the API, which `--json` prints, and the values that the database stores as JSON."""
