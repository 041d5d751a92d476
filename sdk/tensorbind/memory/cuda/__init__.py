"""CUDA itself: the driver, streams and allocators. The only importer of `cuda.bindings`."""
