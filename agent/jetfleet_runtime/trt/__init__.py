"""The TensorRT backend, for releases 8.0 to 11. `release` and `bindings` hold all that differs between them."""
