#!/usr/bin/env python3
"""Time real encoders in tensorkiln, PyTorch and ONNX Runtime in turn, and print a Markdown table.

    encoders.py --device cpu --models minilm,resnet

It needs the Python package and transformers, and downloads the models. On the CPU it also needs
onnx and onnxruntime: the peers compute in f32, and ONNX Runtime gets a graph of fixed shapes.
Beside a GPU the peer is PyTorch with CUDA, in f32 and in f16.
"""

# The peers have no types here.
# ruff: noqa: ANN401

import argparse
import copy
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorkiln
import torch
import transformers

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "whisper": "openai/whisper-tiny",
    "vit": "google/vit-base-patch16-224",
    "resnet": "microsoft/resnet-50",
}
Run = Callable[[], Any]


class Case(NamedTuple):
    """One computation: `ours` gives what `forward(module, given())` does."""

    work: str
    ours: Run
    module: Any
    forward: Callable[[Any, Any], Any]
    given: Run


def sentences(name: str, **machine: Any) -> list[Case]:
    embedder = tensorkiln.Embedder(name, **machine)
    module = transformers.AutoModel.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def forward(module: Any, ids: Any) -> Any:
        return torch.nn.functional.normalize(module(ids).last_hidden_state.mean(1))

    def case(count: int, tokens: int) -> Case:
        texts = [" ".join(["clay", "fire"] * (tokens // 2 - 1))] * count

        def ids() -> Any:
            return torch.from_numpy(tokenizer(texts, return_tensors="np").input_ids)

        work = f"{count} x {ids().shape[1]} tokens"
        return Case(work, lambda: embedder.embed(texts), module, forward, ids)

    return [case(1, 16), case(32, 128)]


def speech(name: str, **machine: Any) -> list[Case]:
    program = tensorkiln.compile(name, **machine)
    module = transformers.WhisperModel.from_pretrained(name).encoder
    mel = torch.randn(1, module.config.num_mel_bins, 2 * module.config.max_source_positions)
    rows = mel[0].T.contiguous().numpy()
    return [Case("encoder, 30 s", lambda: program(rows), module, lambda m, x: m(x)[0], lambda: mel)]


def image(name: str, **machine: Any) -> list[Case]:
    program = tensorkiln.compile(name, **machine)
    module = transformers.AutoModelForImageClassification.from_pretrained(name)
    pixels = torch.randn(1, 3, 224, 224)
    rows = pixels[0].permute(1, 2, 0).contiguous().numpy()
    return [
        Case("one image", lambda: program(rows), module, lambda m, x: m(x).logits, lambda: pixels)
    ]


def joined(case: Case) -> Any:
    whole = torch.nn.Module()
    whole.inner = copy.deepcopy(case.module)
    whole.forward = lambda given: case.forward(whole.inner, given)
    return whole.eval()


def eager(case: Case, device: str, dtype: Any) -> Run:
    """Like tensorkiln, each peer takes texts or arrays, and gives arrays on the host."""
    whole = joined(case).to(device, dtype)

    def run() -> Any:
        with torch.inference_mode():
            given = case.given().to(device)
            given = given.to(dtype) if given.is_floating_point() else given
            return whole(given).float().cpu().numpy()

    return run


def exported(case: Case, threads: int) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its threads would otherwise go on spinning in the others' turns.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "model.onnx")
        torch.onnx.export(joined(case), (case.given(),), path, input_names=["x"], dynamo=False)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": case.given().numpy()})[0]


def peers(case: Case, args: argparse.Namespace) -> list[Run]:
    if args.device == "cpu":
        return [eager(case, "cpu", torch.float32), exported(case, args.threads)]
    return [eager(case, "cuda", dtype) for dtype in (torch.float32, torch.float16)]


def milliseconds(run: Run, seconds: float) -> float:
    """The median of as many runs as fill `seconds`, after the last side's threads have stopped."""
    time.sleep(0.05)
    times: list[float] = []
    while sum(times) < seconds:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def compare(model: str, case: Case, args: argparse.Namespace) -> str:
    sides = [case.ours, *peers(case, args)]
    ours, expected, _ = (np.ravel(run()) for run in sides)
    error = np.linalg.norm(ours - expected) / np.linalg.norm(expected)
    rounds = np.array([[milliseconds(run, 0.1) for run in sides] for _ in range(args.rounds)])
    ratios = rounds[:, 1:].min(axis=1) / rounds[:, 0]
    cells = [model, case.work, *(f"{side:.2f}" for side in np.median(rounds, axis=0))]
    cells += [f"{np.median(ratios):.2f}", f"{ratios.min():.2f} to {ratios.max():.2f}"]
    return f"| {' | '.join(cells)} | {error:.0e} |"


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add("--device", default="cpu", help="cpu, or vulkan[:N] beside peers that use CUDA")
    add("--models", default=",".join(MODELS), help="separated by commas")
    add("--folder", type=Path, help="holds a folder for each model, to use instead of downloads")
    add("--threads", type=int, default=torch.get_num_threads())
    add("--rounds", type=int, default=5, help="how often the sides take turns")
    args = parser.parse_args()
    if unknown := set(args.models.split(",")) - set(MODELS):
        parser.error(f"no model is called {', '.join(unknown)}; there are {', '.join(MODELS)}")
    if args.rounds < 1 or args.threads < 1:
        parser.error("--rounds and --threads must be at least 1")
    if args.device != "cpu" and not torch.cuda.is_available():
        parser.error("beside a GPU the peers use CUDA, which this PyTorch cannot")
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    names = "PyTorch | ONNX Runtime" if args.device == "cpu" else "PyTorch, f32 | f16"
    print(f"| model | work | kiln, ms | {names} | lead | spread | relative error |")
    print("|---|---|--:|--:|--:|--:|--:|--:|", flush=True)
    for model in args.models.split(","):
        cases = {"minilm": sentences, "whisper": speech}.get(model, image)
        name = str(args.folder / model) if args.folder else MODELS[model]
        for case in cases(name, device=args.device, threads=args.threads):
            print(compare(model, case, args), flush=True)


if __name__ == "__main__":
    main()
