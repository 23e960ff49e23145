#!/usr/bin/env python3
"""Check that kiln and llama.cpp agree on a file, time them in turn, and print a Markdown table.

    compare.py cpu --peer DIR
    compare.py gpu --peer DIR --models llama-3.2-1b:q4_k_m --rows decode,prefill:512@4096

A model is a GGUF file, or SHAPE:MIX[:LAYERS] for one that synth_gguf.py writes. A row is
TEST[:TOKENS][@DEPTH][xSEQUENCES], where TEST is prefill or decode.
On the CPU, decoding is also held against the read bandwidth, which peaks.c measures.
docs/benchmarks.md says how to install the peer.
"""

import argparse
import json
import os
import platform
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

HERE = Path(__file__).resolve().parent
# How far the logits may be apart, as a share of their root mean square. Unrelated ones give 1.4.
TOLERANCE = 0.2
CPU_ROWS = "prefill:512,prefill:8,decode,decodex8,prefill:512@4096,decode@4096"
TABLES = {
    "cpu": {
        "llama-3.2-1b:q4_k_m": CPU_ROWS,
        "llama-3.2-1b:q4_0": CPU_ROWS,
        "qwen3-0.6b:q8_0": CPU_ROWS,
        "qwen3-0.6b:f16": CPU_ROWS,
    },
    "gpu": {
        "llama-3.1-8b:q4_k_m": (
            "decode,decode@16384,decodex4,decodex16,decodex32,prefill:512,prefill:512@16384"
        ),
        "llama-3.2-1b:q4_k_m": "decode,prefill:512",
        "qwen3-0.6b:q8_0": "decode",
        "qwen3-30b-a3b:q4_k_m": "decode,prefill:512",
    },
}


class Row(NamedTuple):
    """One measurement, with the fields of `kiln bench --json`."""

    test: str
    tokens: int
    depth: int
    sequences: int

    def __str__(self) -> str:
        text = f"{self.test} {self.tokens}" + (f" at depth {self.depth}" if self.depth else "")
        return text + (f", {self.sequences} sequences" if self.sequences > 1 else "")


def parse_row(text: str, decoded: int) -> Row:
    match = re.fullmatch(r"(prefill|decode)(?::([1-9]\d*))?(?:@(\d+))?(?:x([1-9]\d*))?", text)
    if not match or (match[1] == "prefill" and match[4]):
        sys.exit(f"`{text}` is not a row; write prefill:512@4096 or decode:64x8")
    default = 512 if match[1] == "prefill" else decoded
    return Row(match[1], int(match[2] or default), int(match[3] or 0), int(match[4] or 1))


def run(command: list[str], environment: dict[str, str] | None = None) -> str:
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    if done.returncode:
        sys.exit(f"{shlex.join(command)} failed with status {done.returncode}:\n{done.stderr}")
    # A llama.cpp that was built without the GPU's matrix cores is no fair peer, and says so here.
    for line in done.stderr.splitlines():
        if "matrix cores" in line:
            print(line, file=sys.stderr)
    return done.stdout


def model_file(model: str, folder: Path) -> Path:
    if Path(model).is_file():
        return Path(model)
    if ":" not in model:
        sys.exit(f"`{model}` is neither a file nor SHAPE:MIX")
    path = folder / f"{model.replace(':', '-')}.gguf"
    if not path.exists():
        print(f"writing {path}", file=sys.stderr)
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        shape, mix, *layers = model.split(":")
        flags = [f"--layers={count}" for count in layers]
        run([sys.executable, str(HERE / "synth_gguf.py"), shape, mix, str(partial), *flags])
        partial.rename(path)
    return path


def sweeps(rows: list[Row]) -> list[list[str]]:
    """Flags that measure these rows and no others, loading the model as seldom as they can."""
    flags = []
    for depth in sorted({row.depth for row in rows}):
        here = [row for row in rows if row.depth == depth]
        prompts = ",".join(str(row.tokens) for row in here if row.test == "prefill") or "0"
        decodes = [row for row in here if row.test == "decode"]
        for tokens in sorted({row.tokens for row in decodes}) or [0]:
            sequences = ",".join(str(r.sequences) for r in decodes if r.tokens == tokens) or "1"
            flags.append(f"-p {prompts} -n {tokens} --depth {depth} --sequences {sequences}")
            prompts = "0"
    return [text.split() for text in flags]


def check(model: str, kiln: list[str], answers: str) -> None:
    """Compares the logits after a prompt, and after one more token, with the peer's."""
    expected, tokens = np.load(f"{answers}/expected.npy"), f"{answers}/tokens.npy"
    context = str(len(np.load(tokens)))
    run([*kiln, "--context", context, "--input", f"tokens={tokens}", "-o", answers])
    found = np.load(f"{answers}/logits.npy", mmap_mode="r")[-2:]
    apart = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    report = f"{model}: the logits are {apart[0]:.3f} apart in prefill, {apart[1]:.3f} in decode"
    if not (apart < TOLERANCE).all():
        sys.exit(f"{report}, so one side is wrong")
    print(report, file=sys.stderr)


def build_peaks(folder: str) -> str | None:
    if platform.machine() != "x86_64" or not shutil.which("cc"):
        print("the bandwidth is left out: peaks.c needs x86 and cc", file=sys.stderr)
        return None
    program = f"{folder}/peaks"
    run(["cc", "-O2", "-march=native", "-fopenmp", str(HERE / "peaks.c"), "-o", program])
    return program


def bandwidth(peaks: str, threads: int | None) -> float:
    """The bytes that so many threads read in a second."""
    count = {"OMP_NUM_THREADS": str(threads)} if threads else {}
    return 1e9 * float(run([peaks, "read"], os.environ | count).split()[0])


def shares(kiln: list[str], row: Row, args: argparse.Namespace, folder: str) -> list[float]:
    """For each round, the bytes that decoding reads in a second, over the bandwidth around it."""
    command, trace = [*kiln, *sweeps([row])[0], "--repeats", str(args.repeats)], f"{folder}/trace"
    run([*command, "--trace", trace])
    step = sum(event["args"].get("bytes", 0) for event in json.loads(Path(trace).read_text()))
    found, before = [], bandwidth(args.peaks, args.threads)
    for _ in range(args.rounds):
        speed = json.loads(run(command))[0]["tokens_per_s"]
        after = bandwidth(args.peaks, args.threads)
        found.append(2 * step * speed / (before + after))
        before = after
    return found


def compare(model: str, rows: list[Row], args: argparse.Namespace, answers: str) -> None:
    shared = [str(model_file(model, args.folder))]
    shared += ["--device", "cpu" if args.table == "cpu" else "vulkan"]
    shared += ["--threads", str(args.threads)] if args.threads else []
    options, repeats = [*shared, *shlex.split(args.kiln_flags)], ["--repeats", str(args.repeats)]
    kiln = [args.kiln, "bench", "--json", *options]
    peer = [sys.executable, str(HERE / "peer_bench.py"), *shared, *shlex.split(args.peer_flags)]
    path = os.pathsep.join(filter(None, [args.peer, os.environ.get("PYTHONPATH")]))
    sides = [("peer", peer, os.environ | {"PYTHONPATH": path}), ("kiln", kiln, None)]
    speeds: dict[tuple[str, Row], list[float]] = defaultdict(list)
    # The peer's first run saves its answers, which spares loading a large model once more.
    asking = [] if args.unchecked else ["--answers", answers]
    for turn in range(args.rounds):
        print(f"{model}: round {turn + 1} of {args.rounds}", file=sys.stderr)
        for flags in sweeps(rows):
            # Each side goes first in turn, so that a drifting machine favours neither.
            for side, command, environment in sides[:: -1 if turn % 2 else 1]:
                for result in json.loads(run(command + flags + repeats + asking, environment)):
                    row = Row(*(result[field] for field in Row._fields))
                    speeds[side, row].append(result["tokens_per_s"])
                if asking:
                    check(model, [args.kiln, "eval", *options], answers)
                    asking = []
    for row in rows:
        ours, theirs = speeds["kiln", row], speeds["peer", row]
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        cells = [Path(model).name, str(row)]
        cells += [f"{statistics.median(side):,.1f}" for side in (ours, theirs)]
        cells += [f"{statistics.median(ratios):.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}"]
        if args.peaks and (row.test, row.depth, row.sequences) == ("decode", 0, 1):
            read = shares(kiln, row, args, answers)
            cells.append(f"{statistics.median(read):.0%}, {min(read):.0%} to {max(read):.0%}")
        elif args.peaks:
            cells.append("")
        print(f"| {' | '.join(cells)} |", flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add("table", choices=TABLES, help="the device, with its usual models and rows")
    add("--peer", metavar="DIR", help="the folder that holds llama-cpp-python")
    add("--kiln", default=os.environ.get("KILN", str(HERE.parent / "scripts/kiln")))
    add("--models", help="separated by commas")
    add("--rows", help="separated by commas")
    add("--rounds", type=positive, default=3, help="how often the two sides take turns")
    add("--repeats", type=positive, default=3, help="timings of a row in each turn")
    add("-n", type=positive, default=128, help="tokens to decode, where a row does not say")
    add("--unchecked", action="store_true", help="do not compare the logits first")
    add("--threads", type=positive)
    add("--kiln-flags", default="", help="such as --kiln-flags='--target avx2'")
    add("--peer-flags", default="", help="such as --peer-flags='--flash-attention off'")
    folder = Path(tempfile.gettempdir()) / f"tensorkiln-benches-{os.getuid()}"
    add("--folder", type=Path, default=folder, help="where synthetic models are kept")
    args = parser.parse_args()

    table, work = TABLES[args.table], {}
    for model in args.models.split(",") if args.models else table:
        rows = args.rows or table.get(model, "prefill:512,decode")
        work[model] = list(dict.fromkeys(parse_row(row, args.n) for row in rows.split(",")))
    with tempfile.TemporaryDirectory() as answers:
        args.peaks = build_peaks(answers) if args.table == "cpu" else None
        title, rule = (" of the bandwidth |", "--:|") if args.peaks else ("", "")
        print(f"| model | test | kiln, tokens/s | llama.cpp | ratio | spread |{title}")
        print(f"|---|---|--:|--:|--:|--:|{rule}", flush=True)
        for model, measured in work.items():
            compare(model, measured, args, answers)


if __name__ == "__main__":
    main()
