"""Looking inside a run: `eval --check`, `bench --trace`, and keeping weights on the CPU."""

import json
import re

import numpy as np
import pytest
from oracles import DEVICES, attempt, divergence, evaluate, refusal
from serving import tiny_model

# In f32, two factors of 1e-30 leave nothing. In the interpreter they do.
LOSSY = """\
%x = input name="x" : f32[2, 3]
%w = weight name="w" : f32[3, 3]
%tiny = input name="tiny" : f32[2, 3]
%h = matmul %x %w
%small = mul %h %tiny
%y = mul %small %tiny
output "h" = %h
output "y" = %y
"""
TOKENS = {"tokens": np.int32([3, 1, 4, 1, 5, 9, 2, 6])}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model") / "folder")


def arguments(folder, arrays):
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    return [*(f"--input={name}={folder / name}.npy" for name in arrays), "-o", folder / "out"]


@pytest.mark.parametrize("device", DEVICES)
def test_each_kernel_of_a_model_is_checked(model, device, tmp_path):
    done = attempt("eval", model, *arguments(tmp_path, TOKENS), "--check", "--device", device)
    assert done.returncode == 0, done.stderr
    assert int(re.search(r"(\d+) results agree", done.stderr)[1]) >= 8
    assert (tmp_path / "out/logits.npy").exists()


@pytest.mark.parametrize("device", DEVICES)
def test_the_first_kernel_that_differs_is_named(device, tmp_path):
    (tmp_path / "graph.txt").write_text(LOSSY)
    arrays = {"x": np.ones((2, 3)), "w": np.ones((3, 3)), "tiny": np.full((2, 3), 1e-30)}
    given = arguments(tmp_path, arrays)
    message = refusal("eval", tmp_path / "graph.txt", *given, "--check", "--device", device)
    assert re.search(rf"result 2 of 2 is 100.0% .*mul.*\({device}", message), message


def test_weights_are_kept_on_the_cpu_by_a_pattern(model, tmp_path):
    expected = evaluate(model, TOKENS, "logits", "--device=cpu")
    given = [*arguments(tmp_path, TOKENS), "--device=vulkan"]
    done = attempt("eval", model, *given, r"--on-cpu=blk\.0\.ffn_(gate|down)")
    assert done.returncode == 0 and "not on vulkan:0: its weights match" in done.stderr
    assert divergence(np.load(tmp_path / "out/logits.npy"), expected) < 1e-3
    assert "no weight's name matches" in refusal("eval", model, *given, "--on-cpu=_exps")
    assert "the pattern `(`" in refusal("eval", model, *given, "--on-cpu=(")


def test_a_trace_has_the_calls_of_the_profile(model, tmp_path):
    options = ["--device=cpu", "-p0", "-n2", "--profile", "--peaks", 10, 100]
    done = attempt("bench", model, *options, "--trace", tmp_path / "trace.json")
    rows = re.findall(r"^ *(\d+) .*% +([\d.]+) +([\d.]+) +(\d+)%  ", done.stderr, re.MULTILINE)
    for _, reads, operations, share in rows:
        assert int(share) == pytest.approx(max(10 * float(reads), float(operations)), abs=1.1)
    events = json.loads((tmp_path / "trace.json").read_text())
    calls = [event for event in events if event["ph"] == "X"]
    assert len(calls) == sum(int(row[0]) for row in rows) > 8
