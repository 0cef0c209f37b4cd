"""The TensorRT backend, for releases 8.0 to 11. `release` and `bindings` hold most of what differs between them."""
