"""What to load and how to run it."""

from tensorbind.config.config import Config
from tensorbind.config.input_format import InputFormat
from tensorbind.config.providers import CudaOptions, Provider
from tensorbind.config.ragged import Ragged
from tensorbind.config.state import State

__all__ = ["Config", "CudaOptions", "InputFormat", "Provider", "Ragged", "State"]
