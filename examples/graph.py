"""Builds a small network, runs it on a numpy array, and prints its plan for an H100."""

import numpy as np
import tensorkiln

random = np.random.default_rng(0)
graph = tensorkiln.Graph()
x = graph.input("x", [graph.symbol("rows", 64), 32])
hidden = (x @ graph.weight("up", random.normal(size=(32, 128)))).gelu()
graph.output("y", (hidden @ graph.weight("down", random.normal(size=(128, 4)))).softmax())

program = tensorkiln.compile(graph)
print(program(random.normal(size=(3, 32))).sum(axis=1).round(4))
print(tensorkiln.snapshot(graph, "h100"))
