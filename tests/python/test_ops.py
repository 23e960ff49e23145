"""The definition of each composite op, run by `kiln eval`, against PyTorch."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracles import kiln
from transformers.models.bloom.modeling_bloom import build_alibi_tensor
from transformers.models.gptj.modeling_gptj import apply_rotary_pos_emb as turn_adjacent
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb as turn_halves

torch.manual_seed(0)
INPUTS = {
    "x": 3 * torch.randn(2, 6, 9, 10),
    "signal": torch.randn(5, 3, 16),
    "angles": 3 * torch.randn(5, 8),
    "other": torch.randn(5, 8),
    "patch": torch.randn(1, 2, 3, 10),
    # Whole numbers, so that many are equal.
    "ties": (20 * torch.randn(2, 200)).round(),
    "long": (200 * torch.randn(2, 50_021)).round(),
    "times": torch.tensor([0.0, 1.0, 37.5]),
    "queries": torch.randn(5, 3, 8),
    "keys": F.normalize(torch.randn(5, 3, 8), dim=-1),
    "decays": torch.rand(5, 3, 8),
    "strengths": torch.rand(5, 3, 1),
    "cache": torch.randn(1, 5, 1, 8),
    "sinks": torch.randn(3),
}
WEIGHTS = {
    "filters": torch.randn(4, 6, 3, 2),
    "each": torch.randn(6, 1, 3, 3),
    "taps": torch.randn(7, 3, 5),
}
x, signal, cos, sin, patch, ties, long, times, *others = INPUTS.values()
queries, keys, decays, strengths, cache, sinks = others
filters, each, taps = WEIGHTS.values()


def alibi():
    # BLOOM adds slope * key, which softmax cannot tell from slope * (key - query).
    slopes = build_alibi_tensor(torch.ones(1, 2), 6, torch.float32)[:, :, 1:]
    return x - slopes * (torch.arange(9)[:, None] + 1 - torch.arange(10)).abs()


def accumulated():
    result = x.clone()
    result[1:, 3:5, 2:5] += patch
    return result


def timesteps():
    angles = times[:, None] * torch.exp(-np.log(1e4) * torch.arange(4) / 4)
    return F.pad(torch.cat([angles.cos(), angles.sin()], -1), (0, 1))


def best(values, k):
    return values.argsort(descending=True, stable=True)[:, :k]


def gated(activation):
    return activation(x[..., :5]) * x[..., 5:]


def scan(delta):
    """Gated linear attention, or KDA. Models check the other rules."""
    state, results = torch.zeros(3, 8, 16), []
    for q, k, v, d, s in zip(
        *(t[..., None] for t in (queries, keys, signal, decays, strengths)), strict=True
    ):
        forget = torch.eye(8) - delta * s * k @ k.mT
        state = forget @ (d * state) + s * k @ v.mT
        results.append((q.mT @ state)[:, 0])
    return torch.stack(results)


def attention_with_alibi_and_sinks():
    slopes = build_alibi_tensor(torch.ones(1, 2), 3, torch.float32)[:, :, 1:]
    values, ages = cache.view(5, 8), torch.arange(5)[:, None] - torch.arange(5)
    scores = (queries.transpose(0, 1) @ values.T * 0.3 - slopes * ages).masked_fill(
        ages < 0, -torch.inf
    )
    weights = torch.cat([scores, sinks.view(3, 1, 1).expand(3, 5, 1)], -1).softmax(-1)
    return (weights[..., :5] @ values).transpose(0, 1)


SEQUENCE = [
    "%positions = iota : i32[5]",
    "%zeros = constant values=[0] : i32[5]",
    "%table = constant values=[0] : i32[1, 1]",
    *(f'%{name} = state name="{name}" : f32[1, 3, 8, 16]' for name in ("gla", "kda")),
]
SCANNED = "%zeros %positions %signal %queries %keys %decays %strengths"
CASES = {
    f'recurrence %gla {SCANNED} rule="linear"': scan(delta=False),
    f'recurrence %kda {SCANNED} rule="delta"': scan(delta=True),
    "attention %queries %cache %cache %table %zeros %positions %sinks scale=0.3 alibi=8": (
        attention_with_alibi_and_sinks()
    ),
    "sigmoid %x": x.sigmoid(),
    "silu %x": F.silu(x),
    "tanh %x": x.tanh(),
    "gelu %x": F.gelu(x),
    "gelu_tanh %x": F.gelu(x, approximate="tanh"),
    "gelu_quick %x": x * (1.702 * x).sigmoid(),
    "relu %x": x.relu(),
    "leaky_relu %x slope=0.2": F.leaky_relu(x, 0.2),
    "softplus %x": F.softplus(x),
    "square %x": x.square(),
    "clamp %x min=-1 max=2.5": x.clamp(-1, 2.5),
    'gated %x activation="silu"': gated(F.silu),
    'gated %x activation="gelu"': gated(F.gelu),
    'gated %x activation="relu"': gated(F.relu),
    'gated %x activation="sigmoid"': gated(F.sigmoid),
    "pad %x axis=2 before=1 after=3": F.pad(x, (0, 0, 1, 3)),
    "repeat %x axis=1 times=3": x.repeat(1, 3, 1, 1),
    "accumulate %x %patch start=[1, 3, 2, 0]": accumulated(),
    "mean %x": x.mean(-1, keepdim=True),
    "rms_norm %x epsilon=0.5": F.rms_norm(x, [10], eps=0.5),
    "layer_norm %x epsilon=0.5": F.layer_norm(x, [10], eps=0.5),
    "group_norm %x groups=3 epsilon=0.5": F.group_norm(x, 3, eps=0.5),
    "l2_norm %x epsilon=9": F.normalize(x, dim=-1, eps=9),
    "softmax %x": x.softmax(-1),
    "causal_mask %x past=1": x.masked_fill(torch.ones(9, 10).tril(1) == 0, -torch.inf),
    "alibi %x max_bias=8 past=1": alibi(),
    "cumulative_sum %ties": ties.cumsum(-1),
    "cumulative_sum %long": long.cumsum(-1),
    "argmax %long": long.argmax(-1),
    "argsort %ties": ties.argsort(stable=True),
    "argsort %long": long.argsort(stable=True),
    "top_k %ties k=8": best(ties, 8),
    "top_k %long k=20": best(long, 20),
    'rope %signal %angles %other pairing="halves"': turn_halves(
        signal, signal, cos.repeat(1, 2), sin.repeat(1, 2)
    )[0],
    'rope %signal %angles %other pairing="adjacent"': turn_adjacent(
        signal[None], sin[None], cos[None]
    )[0],
    "im2col %x size=[3, 2] stride=[2, 1] padding=[1, 0]": F.unfold(
        x, (3, 2), padding=(1, 0), stride=(2, 1)
    ).mT.reshape(2, 5, 9, 36),
    "im2row %x size=[3, 2] stride=[2, 1] padding=[1, 0]": F.unfold(
        x.permute(0, 3, 1, 2), (3, 2), padding=(1, 0), stride=(2, 1)
    )
    .reshape(2, 10, 6, 3, 8)
    .permute(0, 3, 4, 2, 1)
    .flatten(3),
    "convolve %x %filters size=[3, 2] stride=[2, 1] padding=[2, 1] dilation=[1, 3]": F.conv2d(
        x, filters, stride=(2, 1), padding=(2, 1), dilation=(1, 3)
    ),
    "convolve %x %each size=[3, 3] padding=[1, 1]": F.conv2d(x, each, padding=1, groups=6),
    "convolve %signal %taps size=[5] stride=[3]": F.conv1d(signal, taps, stride=3),
    "max_pool %x size=[3, 3] stride=[2, 2] padding=[1, 1]": F.max_pool2d(x, 3, 2, 1),
    "average_pool %x size=[2, 3] padding=[1, 1]": F.avg_pool2d(x, (2, 3), 1, 1),
    'upscale %x size=[20, 7] mode="nearest"': F.interpolate(x, (20, 7), mode="nearest"),
    'upscale %x size=[20, 7] mode="linear"': F.interpolate(x, (20, 7), mode="bilinear"),
    'upscale %x size=[20, 7] mode="cubic"': F.interpolate(x, (20, 7), mode="bicubic"),
    "timestep_embedding %times size=9 max_period=10000": timesteps(),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """One graph holds every case, each as an output."""
    folder, lines, arguments = tmp_path_factory.mktemp("ops"), [*SEQUENCE], []
    for kind, tensors in (("input", INPUTS), ("weight", WEIGHTS)):
        for name, tensor in tensors.items():
            np.save(folder / f"{name}.npy", tensor.numpy())
            lines.append(f'%{name} = {kind} name="{name}" : f32{list(tensor.shape)}')
            arguments.append(f"--{kind}={name}={folder / name}.npy")
    for index, case in enumerate(CASES):
        lines += [f"%{index} = {case}", f'output "{index}" = %{index}']
    (folder / "graph.txt").write_text("\n".join(lines))
    kiln("eval", folder / "graph.txt", *arguments, "-o", folder, "--device", "cpu")
    return {case: np.load(folder / f"{index}.npy") for index, case in enumerate(CASES)}


@pytest.mark.parametrize("case", CASES)
def test_op_means_what_it_does_in_pytorch(results, case):
    expected = CASES[case].numpy()
    assert results[case].shape == expected.shape
    # Both sides round to f32 along the way. Indices must be equal.
    size = np.abs(expected[np.isfinite(expected)]).max()
    allowed = 32 * np.finfo(np.float32).eps * size if expected.dtype.kind == "f" else 0
    np.testing.assert_allclose(results[case], expected, rtol=0, atol=allowed)


def test_f32_weights_are_rounded_only_if_allowed_and_for_matrix_cores(tmp_path):
    found = kiln("devices", "--toml", "--device", "vulkan")
    if "coopmat = []" in found:
        pytest.skip("this lavapipe has no cooperative matrices")
    (tmp_path / "fast.toml").write_text(re.sub(r"gigaflops = \d+", "gigaflops = 50000", found))
    # Rows far outside the range of f16 keep as many bits as others.
    exact = np.random.default_rng(0).normal(size=(8, 32)).astype(np.float32)
    sizes = 2.0 ** np.arange(-40, 40, 10, dtype=np.float32)
    np.save(tmp_path / "w.npy", exact * sizes[:, None])
    cores = ["--device=vulkan", "--target=fast.toml"]
    for first_line, rows, options, dtype in [
        ("round weights", 32, cores, np.float16),
        ("round weights", 1, cores, np.float32),
        ("round weights", 32, ["--device=cpu"], np.float32),
        ("", 32, cores, np.float32),
    ]:
        (tmp_path / "graph.txt").write_text(f"""{first_line}
            %x = input name="x" : f32[{rows}, 32]
            %w = weight name="w" : f32[8, 32]
            %y = matmul %x %w
            output "y" = %y
        """)
        np.save(tmp_path / "x.npy", np.eye(rows, 32))
        given = ["--input=x=x.npy", "--weight=w=w.npy", "-o", ".", *options]
        kiln("eval", "graph.txt", *given, cwd=tmp_path)
        expected = exact.T[:rows].astype(dtype) * sizes
        np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), expected)
