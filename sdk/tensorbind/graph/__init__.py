"""Everything that reads or rewrites ONNX. It never runs a model itself."""
