"""Vulkan that is missing or fails: a clear error or the CPU, and never a crash or a leak."""

import ctypes
import itertools
import json
import os
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pytest
from oracles import attempt, kiln

GRAPH = """
%x = input name="x" : f32[1, 32]
%w = weight name="w" : f32[4, 32]
%y = matmul %x %w
output "y" = %y
"""
INTEGRATED, DISCRETE = {"KIND": "1"}, {"KIND": "2"}


@pytest.fixture
def evaluate(tmp_path):
    """Runs the graph, and checks its result if there is one."""
    (tmp_path / "graph.txt").write_text(GRAPH)
    np.save(tmp_path / "x.npy", np.ones((1, 32)))
    np.save(tmp_path / "w.npy", np.eye(4, 32))
    arguments = ["eval", "graph.txt", "--input=x=x.npy", "--weight=w=w.npy", "-o", "."]

    def run(device, variables):
        (tmp_path / "y.npy").unlink(missing_ok=True)
        options = dict(cwd=tmp_path, env=os.environ | variables, timeout=60)
        result = attempt(*arguments, "--device", device, **options)
        if result.returncode == 0:
            np.testing.assert_allclose(np.load(tmp_path / "y.npy"), 1, rtol=1e-3)
        else:
            assert result.returncode == 1, result.stderr
            assert result.stderr.splitlines()[-1].startswith("error: "), result.stderr
        return result

    return run


def test_without_a_driver_the_cpu_runs_and_the_reason_is_shown(evaluate, tmp_path):
    variables = {"VK_DRIVER_FILES": str(tmp_path / "missing.json")}
    assert evaluate("auto", variables).returncode == 0
    assert "Vulkan" in evaluate("vulkan", variables).stderr
    listing = attempt("devices", env=os.environ | variables)
    assert listing.returncode == 0
    assert "Vulkan does not start" in listing.stdout + listing.stderr


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    """The folder of the failing loader."""
    folder, source = tmp_path_factory.mktemp("loader"), Path(__file__).with_name("failing_vulkan.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", folder / "libvulkan.so.1"], check=True)
    return folder


@pytest.fixture
def variables(loader, tmp_path):
    """What puts the failing loader in place of the real one."""
    ctypes.CDLL("libvulkan.so.1")
    mapped = Path("/proc/self/maps").read_text().split()
    return {
        "REAL_LOADER": next(path for path in mapped if "/libvulkan.so" in path),
        "LD_LIBRARY_PATH": f"{loader}:{os.environ.get('LD_LIBRARY_PATH', '')}",
        "FAIL_AT": "0",
        "REPORT": str(tmp_path / "report"),
        # The layers would double the time, and cannot see the calls that fail.
        "KILN_VALIDATE": "0",
    }


def report(variables):
    return json.loads(Path(variables["REPORT"]).read_text())


def test_auto_takes_a_card_and_leaves_it_if_it_fails(evaluate, variables):
    variables |= DISCRETE
    assert "takes vulkan:0" in attempt("devices", env=os.environ | variables).stdout
    for number in range(1, 40):
        result = evaluate("auto", variables | {"FAIL_AT": str(number)})
        if report(variables)["failed"] == "AllocateMemory":
            break
    assert result.returncode == 0 and "since the GPU failed: out of memory" in result.stderr


def test_each_call_of_a_load_and_a_run_may_fail(evaluate, variables):
    # A card takes the most calls, since its weights are staged.
    variables |= DISCRETE
    refused = set()
    for number in itertools.count(1):
        result = evaluate("vulkan", variables | {"FAIL_AT": str(number)})
        call = report(variables)["failed"]
        assert report(variables)["alive"] == 0, f"call {number}, {call}"
        if call == "none":
            break
        if result.returncode:
            refused.add(call)
    assert result.returncode == 0, result.stderr
    assert refused >= {"CreateDevice", "AllocateMemory", "CreateComputePipelines", "QueueSubmit"}


@pytest.fixture
def chain(tmp_path):
    """Runs layers that keep their input, on a GPU with some figures changed.

    The layers take the weights `even` and `odd` in turn.
    """
    cpu = kiln("devices", "--toml", "--device=cpu").replace("gpus = []", "")
    np.save(tmp_path / "w.npy", np.eye(256))
    arguments = ["eval", "graph.txt", "--input=x=x.npy", "-o", "."]
    arguments += [
        "--weight=even=w.npy",
        "--weight=odd=w.npy",
        "--device=vulkan",
        "--target=gpu.toml",
    ]

    def run(figures, variables, layers=4, rows=1024):
        lines = [f'%0 = input name="x" : f32[{rows}, 256]']
        names = ["even", "odd"]
        lines += [f'%{name} = weight name="{name}" : f32[256, 256]' for name in names]
        lines += [f"%{layer + 1} = matmul %{layer} %{names[layer % 2]}" for layer in range(layers)]
        (tmp_path / "graph.txt").write_text("\n".join([*lines, f'output "y" = %{layers}']))
        x = np.arange(rows * 256).reshape(rows, 256) % 7
        np.save(tmp_path / "x.npy", x)
        (tmp_path / "gpu.toml").write_text(f"{cpu}\n[[gpus]]\n{figures}")
        result = attempt(*arguments, cwd=tmp_path, env=os.environ | variables, timeout=60)
        if variables.get("FAIL_AT", "0") == "0":
            assert result.returncode == 0, result.stderr
        if result.returncode == 0:
            np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), x)
        return result

    return run


@pytest.mark.parametrize(
    ("figure", "reason"),
    [("max_buffer = 65536", "the largest has 64 KiB"), ("memory = 65536", "MiB needed")],
)
def test_what_a_gpu_cannot_hold_runs_on_the_cpu_with_one_line(chain, figure, reason):
    [line] = chain(figure, {}).stderr.splitlines()
    assert "vulkan:0" in line and reason in line


def test_a_slow_gpu_gets_more_and_shorter_submissions(chain, variables):
    def submissions(gigaflops):
        chain(f"gigaflops = {gigaflops}", variables)
        return report(variables)["QueueSubmit"]

    assert submissions(1) > submissions(10_000)


SPLIT = 'without = ["odd"]\nbarrier_nanoseconds = 0\n'


@pytest.mark.parametrize(
    ("figure", "device", "copies", "barriers"),
    [("unified = false", DISCRETE, 2, 3), ("unified = true", INTEGRATED, 0, 1)],
    ids=["card", "unified"],
)
def test_the_calls_of_one_trip_to_a_gpu(chain, figure, device, copies, barriers, variables):
    chain(SPLIT + figure, variables | device, layers=13, rows=4)
    fewer = report(variables)
    chain(SPLIT + figure, variables | device, layers=15, rows=4)
    more = report(variables)
    added = {name: more[name] - fewer[name] for name in more if more[name] != fewer[name]}
    del added["calls"]
    recorded = ["AllocateCommandBuffers", "BeginCommandBuffer", "EndCommandBuffer"]
    expected = dict.fromkeys([*recorded, "QueueSubmit", "WaitSemaphores"], 1)
    expected |= {"CmdCopyBuffer": copies, "copied": 4096 * copies, "CmdPipelineBarrier": barriers}
    assert added == {name: count for name, count in expected.items() if count}


def test_a_split_run_may_fail_at_each_submission_and_wait(chain, variables):
    variables |= DISCRETE
    chain(SPLIT, variables, rows=4)
    # The run's two trips make the last calls that can fail.
    last = report(variables)["calls"]
    for number, call in enumerate(2 * ["QueueSubmit", "WaitSemaphores"], last - 3):
        result = chain(SPLIT, variables | {"FAIL_AT": str(number)}, rows=4)
        assert (report(variables)["failed"], report(variables)["alive"]) == (call, 0)
        assert result.returncode == 1 and "lost" in result.stderr, result.stderr


@pytest.mark.parametrize(
    ("device", "allocates", "copies"),
    [
        (INTEGRATED, False, False),
        (INTEGRATED | {"WITHOUT": "VK_EXT_external_memory_host"}, True, False),
        (DISCRETE, True, True),
    ],
    ids=["imported", "unified", "card"],
)
def test_only_a_card_copies_weights_and_ports(device, allocates, copies, variables, tmp_path):
    """The weights are 64 MiB, several times what is staged at once.

    Their rows' gains are 16 KiB, and so is each port.
    """
    graph = GRAPH.replace("[4,", "[4096,").replace("32]", "4096]")
    (tmp_path / "graph.txt").write_text(graph)
    np.save(tmp_path / "x.npy", np.ones((1, 4096)))
    np.save(tmp_path / "w.npy", np.diag(np.arange(4096, dtype=np.float32)))
    arguments = ["eval", "graph.txt", "--input=x=x.npy", "--weight=w=w.npy", "-o", "."]
    kiln(*arguments, cwd=tmp_path, env=os.environ | variables | device)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy")[0], np.arange(4096))
    allocated, copied = report(variables)["allocated"] >> 26, report(variables)["copied"] >> 10
    assert (allocated, copied) == (allocates, copies * (65536 + 3 * 16))


def described(variables):
    options = dict(env=os.environ | variables)
    [gpu] = tomllib.loads(kiln("devices", "--toml", "--device=vulkan", **options))["gpus"]
    return gpu


def test_two_heaps_of_an_integrated_gpu_count_once(variables):
    variables |= {"WITHOUT": "VK_EXT_memory_budget"}
    assert described(variables | INTEGRATED)["memory"] == described(variables)["memory"]


def test_a_subgroup_size_that_cannot_be_pinned_is_not_used(evaluate, variables):
    assert "subgroup" in described(variables)
    variables |= {"WITHOUT": "VK_EXT_subgroup_size_control"}
    assert "subgroup" not in described(variables)
    assert evaluate("vulkan", variables).returncode == 0


def test_subgroups_have_the_only_size_or_the_smallest_that_can_be_pinned(variables):
    compute = 32
    sizes = {"64 64 0": 64, "8 32 0": None, f"8 32 {compute}": 8, f"32 64 {compute}": 32}
    for offered, size in sizes.items():
        assert described(variables | {"SUBGROUPS": offered}).get("subgroup") == size


def test_a_cpu_quota_limits_the_threads(evaluate, tmp_path):
    source = Path(__file__).with_name("mock_cgroup.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", tmp_path / "mock.so"], check=True)
    (tmp_path / "cgroup").write_text("1:cpu:/mock\n")
    (tmp_path / "mountinfo").write_text(f"1 1 0:1 /mock {tmp_path} rw - cgroup cgroup rw,cpu\n")
    (tmp_path / "cpu.cfs_period_us").write_text("100000")

    def workers(cores):
        (tmp_path / "cpu.cfs_quota_us").write_text(f"{cores}00000")
        variables = {"LD_PRELOAD": str(tmp_path / "mock.so"), "RAYON_NUM_THREADS": "1"}
        return evaluate("cpu", variables).stderr.count("a thread starts")

    assert workers(2) - workers(1) == min(len(os.sched_getaffinity(0)), 2) - 1
