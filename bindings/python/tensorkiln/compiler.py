"""Compiles, saves and inspects a graph, or any model that the `kiln` command takes."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ._native import Loader, Program, Source
from .graph import Graph

Path: TypeAlias = str | os.PathLike[str]
# For each bucket, smallest first, a bound for each symbol. Each gets kernels of its own.
Buckets: TypeAlias = Sequence[Sequence[int]]


def _source(model: Graph | Path, buckets: Buckets, context: int | None = None) -> Source:
    if isinstance(model, Graph):
        return model._source(buckets)
    return Source.open(os.fspath(model), context, 1, buckets, None)


def compile(
    model: Graph | Path,
    *,
    device: str = "auto",
    threads: int | None = None,
    target: Path | None = None,
    buckets: Buckets = (),
) -> Program:
    """Compiles a graph for this machine, or loads a .kiln file.

    `device` is auto, cpu, vulkan or vulkan:N. With a `target`, no more of the device is used than
    that offers.
    """
    loader = Loader(device, threads, None if target is None else os.fspath(target))
    return _source(model, buckets).load(loader)


def save(
    model: Graph | Path,
    path: Path,
    *,
    targets: Sequence[Path] = ("host",),
    store: Literal["all", "packed", "none"] = "all",
    buckets: Buckets = (),
    context: int | None = None,
) -> None:
    """Compiles ahead of time into a .kiln file. A target is a built-in name or a TOML file."""
    names = [targets] if isinstance(targets, str) else [os.fspath(name) for name in targets]
    _source(model, buckets, context).save(path, names, store)


def snapshot(
    model: Graph | Path,
    target: Path,
    stage: Literal["graph", "fused", "plan", "glsl", "clif"] = "plan",
    *,
    buckets: Buckets = (),
    context: int | None = None,
) -> str:
    """A stage of lowering as stable text. It needs neither the weights nor the device."""
    return _source(model, buckets, context).snapshot(os.fspath(target), stage)


@dataclass(frozen=True)
class Device:
    """The memory that a plan takes on one device."""

    name: str
    description: str
    weights_bytes: int
    state_bytes: int
    scratch_bytes: int

    @property
    def peak_bytes(self) -> int:
        return self.weights_bytes + self.state_bytes + self.scratch_bytes


@dataclass(frozen=True)
class Kernel:
    """One step of a plan, with the weights, inputs, states and outputs that it touches."""

    device: str
    description: str
    tier: str
    reads: list[str]
    writes: list[str]


@dataclass(frozen=True)
class Bucket:
    """The steps of the runs whose lengths are within `bounds`."""

    bounds: list[int]
    dispatches: int
    barriers: int
    transfers: int
    kernels: list[Kernel]

    def touching(self, name: str) -> list[Kernel]:
        """Where the ops on a weight, an input, a state or an output went."""
        return [kernel for kernel in self.kernels if name in kernel.reads + kernel.writes]


@dataclass(frozen=True)
class Plan:
    """What the compiler made of a graph. `notes` say why any work is not on the first device."""

    devices: list[Device]
    buckets: list[Bucket]
    notes: list[str]


def inspect(
    model: Graph | Path, target: Path = "host", *, buckets: Buckets = (), context: int | None = None
) -> Plan:
    """The plan for `target`. It needs neither the weights nor the device."""
    plan = json.loads(_source(model, buckets, context).inspect(os.fspath(target)))
    for bucket in plan["buckets"]:
        bucket["kernels"] = [Kernel(**kernel) for kernel in bucket["kernels"]]
    devices = [Device(**device) for device in plan["devices"]]
    return Plan(devices, [Bucket(**bucket) for bucket in plan["buckets"]], plan["notes"])
