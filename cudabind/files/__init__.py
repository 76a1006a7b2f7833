"""Tensors in safetensors files."""

from cudabind.files.finding import TensorList, list_tensors
from cudabind.files.loading import load_tensors
from cudabind.files.saving import Saving, save_tensors

__all__ = ["Saving", "TensorList", "list_tensors", "load_tensors", "save_tensors"]
