"""The broker, and the server's end of the link to devices."""
