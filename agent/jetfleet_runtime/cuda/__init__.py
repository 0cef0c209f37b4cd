"""A CUDA context, one stream and memory: through pycuda, or straight through the driver while pycuda is missing."""
