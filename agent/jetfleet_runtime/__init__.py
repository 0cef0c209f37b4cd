"""Probes, builds and serves under the system's Python, 3.6 or later, because only that one has `tensorrt`.

The TensorRT path needs nothing else: it uses pycuda and NumPy when they are there, and works when they are not.
"""
