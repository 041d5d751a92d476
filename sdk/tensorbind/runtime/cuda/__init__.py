"""Running on the CUDA provider."""
