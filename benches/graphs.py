"""Times small and large graphs from the Python package beside PyTorch, on the CPU."""

import argparse
import timeit
from collections.abc import Callable

import numpy as np
import tensorkiln
import torch
from torch.nn.functional import linear

# What the graph computes from its input, and the same for PyTorch.
Case = tuple[tensorkiln.Tensor, Callable[[torch.Tensor], torch.Tensor]]


def chain(x: tensorkiln.Tensor, width: int) -> Case:
    return (x * 1.5 + 0.25).sigmoid() * x - 1, lambda x: (x * 1.5 + 0.25).sigmoid() * x - 1


def softmax(x: tensorkiln.Tensor, width: int) -> Case:
    return x.softmax(), lambda x: x.softmax(-1)


def mlp(x: tensorkiln.Tensor, width: int, name: str) -> Case:
    shapes = [(4 * width, width), (4 * width,), (width, 4 * width), (width,)]
    up, lift, down, bias = (torch.randn(shape) / shape[-1] ** 0.5 for shape in shapes)
    w = [x.graph.weight(f"w{n}", t.numpy()) for n, t in enumerate([up, lift, down, bias])]
    y = x.graph.apply(name, x.linear(w[0]) + w[1]).linear(w[2]) + w[3]
    activation = getattr(torch.nn.functional, name)
    return y, lambda x: linear(activation(linear(x, up, lift)), down, bias)


def relu_mlp(x: tensorkiln.Tensor, width: int) -> Case:
    return mlp(x, width, "relu")


def gelu_mlp(x: tensorkiln.Tensor, width: int) -> Case:
    return mlp(x, width, "gelu")


def compare(case: Callable[[tensorkiln.Tensor, int], Case], shape: list[int], threads: int) -> str:
    graph, given = tensorkiln.Graph(), torch.randn(shape)
    y, peer = case(graph.input("x", shape), shape[1])
    graph.output("y", y)
    program, array = tensorkiln.compile(graph, device="cpu", threads=threads), given.numpy()
    error = np.abs(program(array) - peer(given).numpy()).max()
    timers = [timeit.Timer(lambda: program(array)), timeit.Timer(lambda: peer(given))]
    count = max(1, timers[1].autorange()[0] // 10)
    # The two take turns, and each keeps its best round.
    rounds = [[timer.timeit(count) for timer in timers] for _ in range(15)]
    ours, theirs = np.min(rounds, axis=0) / count * 1e6
    name = f"{case.__name__} {shape[0]} x {shape[1]}"
    return f"| {name} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f} | {error:.0e} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    threads = parser.parse_args().threads
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    print("| graph | tensorkiln, µs | PyTorch, µs | ratio | largest difference |")
    print("|---|---|---|---|---|")
    with torch.inference_mode():
        for case in [chain, softmax, relu_mlp, gelu_mlp]:
            large = [1024, 4096] if case in (chain, softmax) else [256, 1024]
            for shape in [[1, 64], [64, 256], large]:
                print(compare(case, shape, threads), flush=True)


if __name__ == "__main__":
    main()
