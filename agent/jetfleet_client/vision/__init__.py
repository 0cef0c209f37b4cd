"""The arithmetic from a picture to a model's input, and from its outputs to predictions.

The server, the agent and the client all use it, so it needs only Python 3.6 and NumPy 1.13, and imports nothing else
of ours. It lies inside the client's folder because the pip of JetPack 4 and 5 copies only that folder to install it.
`settings` and `geometry` do without NumPy too, for the serving process.
"""
