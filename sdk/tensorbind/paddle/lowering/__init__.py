"""Writes Paddle's operators as ONNX. No size that a program declares is built in, as Paddle enforces none."""
