"""Inputs for a model: given in Python, read from files, or generated."""

from tensorbind.tools.inputs.request import Inputs, InputsLike
from tensorbind.tools.inputs.sample import Sample
from tensorbind.tools.inputs.series import STEPS, one_of_each_shape, sample_for, samples_for

__all__ = ["STEPS", "Inputs", "InputsLike", "Sample", "one_of_each_shape", "sample_for", "samples_for"]
