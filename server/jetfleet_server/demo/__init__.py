"""`jetfleet demo`: a whole fleet on one machine."""
