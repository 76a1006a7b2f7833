"""cuBLAS and cuRAND, bound to a stream. NumPy stands in for them on host devices."""

from cudabind.libs.blas import Blas
from cudabind.libs.random import Random

__all__ = ["Blas", "Random"]
