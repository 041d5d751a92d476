"""Mock CUDA libraries, under onnxruntime's real CUDA provider and `cuda.bindings`. See README.md."""

import os

ACTIVE = "MOCK_CUDA_LIB" in os.environ
