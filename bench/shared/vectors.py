"""The form in which the data sets give their vectors to the systems."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Vectors = NDArray[np.float32]


@dataclass(frozen=True)
class DataSet:
    name: str
    metric: str
    rows: Vectors
    queries: Vectors
    """Drawn like the rows, and not among them."""
