"""The Open Inference Protocol on loopback, for applications that cannot import the client."""
