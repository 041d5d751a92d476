"""The Predictor, its handles and its run cycle."""

from tensorbind.predictor.handles import InputHandle, OutputHandle
from tensorbind.predictor.predictor import Predictor, create_predictor

__all__ = ["InputHandle", "OutputHandle", "Predictor", "create_predictor"]
