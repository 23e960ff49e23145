"""A tensor graph compiler and runtime for Vulkan and the CPU.

>>> import numpy as np, tensorkiln
>>> graph = tensorkiln.Graph()
>>> x = graph.input("x", [4])
>>> graph.output("y", x * x + 1)
>>> tensorkiln.compile(graph)(np.arange(4))
array([ 1.,  2.,  5., 10.], dtype=float32)
"""

from ._native import Error, Program, __version__
from .compiler import Bucket, Device, Kernel, Plan, compile, inspect, save, snapshot
from .graph import Graph, Symbol, Tensor
from .text import Embedder, LanguageModel

__all__ = [
    "Bucket",
    "Device",
    "Embedder",
    "Error",
    "Graph",
    "Kernel",
    "LanguageModel",
    "Plan",
    "Program",
    "Symbol",
    "Tensor",
    "__version__",
    "compile",
    "inspect",
    "save",
    "snapshot",
]
