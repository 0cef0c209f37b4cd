"""The HTTPS API. A route parses its request, calls a feature's service function or view, and returns the answer."""
