"""Weight formats against the gguf package, and `kiln quantize` against llama.cpp."""

import resource
import signal

import gguf
import numpy as np
import pytest
from oracles import DEVICES, kiln, language_model, peer_quantize, quantize, refusal

FORMATS = [
    "q4_0",
    "q4_1",
    "q5_0",
    "q5_1",
    "q8_0",
    "q2_k",
    "q3_k",
    "q4_k",
    "q5_k",
    "q6_k",
    "iq4_nl",
    "iq4_xs",
    "iq3_s",
    "iq3_xxs",
    "iq2_s",
    "iq2_xs",
    "iq2_xxs",
    "iq1_m",
    "iq1_s",
    "tq1_0",
    "tq2_0",
    "mxfp4",
    "nvfp4",
]
MIXES = [
    "bf16",
    "q8_0",
    "q6_k",
    "q5_k_m",
    "q5_k_s",
    "q5_1",
    "q5_0",
    "q4_k_m",
    "q4_k_s",
    "q4_1",
    "q4_0",
    "iq4_nl",
    "iq4_xs",
    "q3_k_l",
    "q3_k_m",
    "q3_k_s",
    "q2_k",
]
ROWS, WIDTH = 37, 512


def random_blocks(kind):
    """Random bytes, without the blocks whose factors are not finite."""
    block, size = gguf.GGML_QUANT_SIZES[kind]
    count, random = ROWS * WIDTH // block, np.random.default_rng(0)
    blocks = random.integers(256, size=(2 * count, size), dtype=np.uint8)
    if kind.name == "MXFP4":
        blocks[:, 0] = random.integers(104, 144, 2 * count)
    with np.errstate(all="ignore"):
        finite = np.isfinite(gguf.dequantize(blocks, kind)).all(axis=1)
    return blocks[finite][:count].reshape(ROWS, -1)


@pytest.mark.parametrize("device", DEVICES)
def test_formats_decode_as_in_the_gguf_package(device, tmp_path):
    writer, expected = gguf.GGUFWriter(tmp_path / "weights.gguf", "none"), {}
    graph = [f"%rows = iota : i32[{ROWS}]"]
    for name in FORMATS:
        kind = gguf.GGMLQuantizationType[name.upper()]
        blocks = random_blocks(kind)
        writer.add_tensor(name, blocks, raw_dtype=kind)
        expected[name] = gguf.dequantize(blocks, kind)
        graph += [
            f'%{name} = weight name="{name}" : {name}[{ROWS}, {WIDTH}]',
            f"%{name}_rows = gather %{name} %rows",
            f'output "{name}" = %{name}_rows',
            # Only a lookup or a matmul reads a weight as it is packed.
            f"%{name}_floats = cast %{name} : f32[{ROWS}, {WIDTH}]",
            f'output "{name}_plain" = %{name}_floats',
        ]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    (tmp_path / "graph.txt").write_text("\n".join(graph))
    options = ["--weights", writer.path, "--device", device, "-o", tmp_path]
    kiln("eval", tmp_path / "graph.txt", *options)
    for name in FORMATS:
        for file in (f"{name}.npy", f"{name}_plain.npy"):
            assert np.array_equal(np.load(tmp_path / file), expected[name]), file


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    """Enough layers for every rule of the mixes, and one width that needs short blocks."""
    folder = tmp_path_factory.mktemp("floats")
    sizes = dict(hidden_size=256, intermediate_size=256, head_dim=8, num_key_value_heads=1)
    language_model("llama", num_hidden_layers=16, **sizes).save_pretrained(folder)
    return quantize(folder, "f32", folder / "f32.gguf")


def tensors(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def formats(file):
    return {name: tensor.tensor_type for name, tensor in file.items()}


@pytest.mark.parametrize("mix", MIXES)
def test_a_mix_has_the_formats_of_llama_cpp_and_no_more_error(floats, mix, tmp_path):
    exact = tensors(floats)
    ours = tensors(quantize(floats, mix, tmp_path / "ours.gguf"))
    theirs = tensors(peer_quantize(floats, mix, tmp_path / "theirs.gguf"))

    def squared_error(file):
        values = (gguf.dequantize(file[name].data, file[name].tensor_type) for name in exact)
        return sum(np.square(a - b.data).sum() for a, b in zip(values, exact.values(), strict=True))

    assert formats(ours) == formats(theirs)
    assert squared_error(ours) <= squared_error(theirs)


@pytest.mark.parametrize("mix", ["q4_k_m", "q3_k_l"])
def test_experts_get_the_formats_of_llama_cpp(mix, tmp_path):
    sizes = dict(hidden_size=256, intermediate_size=32, num_hidden_layers=1, num_local_experts=8)
    language_model("mixtral", **sizes).save_pretrained(tmp_path)
    floats = quantize(tmp_path, "f32", tmp_path / "f32.gguf")
    ours = tensors(quantize(tmp_path, mix, tmp_path / "ours.gguf"))
    assert formats(ours) == formats(tensors(peer_quantize(floats, mix, tmp_path / "theirs.gguf")))


def test_a_full_disk_leaves_the_old_file(floats, tmp_path):
    def fill_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    target = tmp_path / "out.gguf"
    target.write_text("old")
    assert "out.gguf" in refusal("quantize", floats, "f16", "-o", target, preexec_fn=fill_disk)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_the_source_is_not_overwritten(floats):
    assert "being read" in refusal("quantize", floats, "q4_0", "-o", floats)


@pytest.mark.parametrize(("value", "mix"), [(np.nan, "q4_0"), (1e5, "f16"), (1e30, "q8_0")])
def test_values_that_a_format_cannot_hold_are_refused(value, mix, tmp_path):
    model = language_model("llama")
    model.lm_head.weight[3, 5] = value
    model.save_pretrained(tmp_path)
    assert "`output.weight`" in refusal("quantize", tmp_path, mix, "-o", tmp_path / "out.gguf")
    assert not list(tmp_path.glob("*.gguf"))
