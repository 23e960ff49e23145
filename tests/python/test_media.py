"""ViT, ResNet and Whisper against transformers, from image and audio files."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from oracles import DEVICES, error, evaluate, json_lines, kiln, randomised, refusal
from PIL import Image, ImageDraw
from transformers import (
    AutoModelForImageClassification,
    ConvNextImageProcessorPil,
    ViTImageProcessorPil,
    WhisperForConditionalGeneration,
    WhisperModel,
    WhisperProcessor,
)

WHISPER = "openai/whisper-tiny"
RESNET = "microsoft/resnet-50"
# Three sentences synthesised by Piper's public-domain LJSpeech voice, in Ogg Vorbis at 16 kHz.
SPEECH = Path(__file__).with_name("speech.ogg")

SMALL_RESNET = dict(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 2])
SMALL_VIT = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=2)
CLASSIFIERS = {
    "vit": ("vit", SMALL_VIT | dict(image_size=36, patch_size=4)),
    "bottleneck": ("resnet", SMALL_RESNET | dict(downsample_in_bottleneck=True)),
    "basic": ("resnet", SMALL_RESNET | dict(layer_type="basic", downsample_in_first_stage=True)),
}


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_small_classifiers_agree_with_transformers(name, tmp_path):
    model_type, settings = CLASSIFIERS[name]
    model = randomised(AutoModelForImageClassification, model_type, num_labels=11, **settings)
    model.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"size": 36}))
    pixels = torch.randn(36, 36, 3)
    expected = model(pixels.permute(2, 0, 1)[None]).logits.numpy()
    for device in DEVICES:
        found = evaluate(tmp_path, {"pixels": pixels.numpy()}, "logits", "--device", device)
        assert error(found, expected) < 0.02


@pytest.fixture(scope="module")
def picture():
    """A house under the sun, before a sky that darkens to the left."""
    image = Image.merge("RGB", [Image.linear_gradient("L").rotate(90)] * 3).resize((500, 333))
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 250, 500, 333), "green")
    draw.rectangle((150, 150, 330, 280), "beige", "black", 3)
    draw.polygon([(130, 150), (240, 60), (350, 150)], "darkred")
    draw.ellipse((370, 30, 440, 100), "yellow")
    return image


@pytest.mark.parametrize(
    ("name", "processor"),
    [("google/vit-base-patch16-224", ViTImageProcessorPil), (RESNET, ConvNextImageProcessorPil)],
)
def test_trained_classifiers_agree_with_transformers(name, processor, picture, tmp_path):
    model = AutoModelForImageClassification.from_pretrained(name)
    inputs = processor.from_pretrained(name)(picture, return_tensors="pt")
    expected = model(**inputs).logits[0].log_softmax(-1).numpy()
    # The second file lies on its side, as a phone's photo does, and says so.
    files, turned = [tmp_path / "plain.png", tmp_path / "turned.webp"], Image.Exif()
    turned[0x0112] = 6
    picture.save(files[0])
    picture.transpose(Image.Transpose.ROTATE_90).save(files[1], lossless=True, exif=turned)
    plain, turned = json_lines("classify", name, *files, "--top=1000", "--json", "--device=cpu")
    assert plain["classes"] == turned["classes"]
    assert plain["classes"][0]["label"] == model.config.id2label[expected.argmax()]
    found = [entry["probability"] for entry in sorted(plain["classes"], key=lambda c: c["id"])]
    assert np.dot(np.exp(expected), expected - np.log(found)) < 2e-3


@pytest.mark.parametrize("device", DEVICES)
def test_small_whisper_encoder_agrees_with_transformers(device, tmp_path):
    class Kind:
        from_config = WhisperModel._from_config

    sizes = dict(d_model=64, num_mel_bins=16, max_source_positions=75, vocab_size=51865)
    for side in ["encoder", "decoder"]:
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 96}
    model = randomised(Kind, "whisper", **sizes)
    model.save_pretrained(tmp_path)
    mel = torch.randn(150, 16)
    expected = model.encoder(mel.T[None]).last_hidden_state[0].numpy()
    found = evaluate(tmp_path, {"mel": mel.numpy()}, "encoded", "--device", device)
    assert error(found, expected) < 0.02


def words(text):
    return "".join(c for c in text.lower() if c.isalnum() or c.isspace()).split()


def test_a_long_recording_is_transcribed_as_by_transformers(tmp_path):
    speech, rate = soundfile.read(SPEECH, dtype="float32")
    speech = np.concatenate([speech, np.zeros(20 * rate, "f"), speech, speech])
    soundfile.write(tmp_path / "long.wav", speech, rate, "FLOAT")
    processor = WhisperProcessor.from_pretrained(WHISPER)
    model = WhisperForConditionalGeneration.from_pretrained(WHISPER)

    # transformers pads the last window of a long recording otherwise than a short recording, so
    # it gets one window at a time.
    def window(start):
        inputs = processor(speech[round(start * rate) :], sampling_rate=rate, return_tensors="pt")
        once = dict(return_timestamps=True, force_unique_generate_call=True)
        [tokens] = model.generate(**inputs, **once)
        segments = processor.tokenizer.decode(tokens, output_offsets=True)["offsets"]
        return [(s["text"], start + s["timestamp"][0], start + s["timestamp"][1]) for s in segments]

    expected = window(0.0)
    expected += window(expected[-1][2])
    found = json_lines("transcribe", WHISPER, tmp_path / "long.wav", "--json", "--device=cpu")
    assert len(found) == 9
    for ours, (text, start, end) in zip(found, expected, strict=True):
        assert ours["text"] == text
        times = [start, min(end, len(speech) / rate)]
        assert [ours["start"], ours["end"]] == pytest.approx(times, abs=0.05)


def test_other_rates_channels_and_codecs_give_the_same_words(tmp_path):
    speech, rate = soundfile.read(SPEECH)
    count = len(speech) * 44100 // rate
    resampled = np.fft.irfft(np.fft.rfft(speech), count) * count / len(speech)
    soundfile.write(tmp_path / "stereo.mp3", np.stack([0 * resampled, resampled], 1), 44100)
    expected = words(kiln("transcribe", WHISPER, SPEECH, "--device=cpu"))
    assert expected[:4] == ["the", "weather", "is", "good"]
    found = kiln("transcribe", WHISPER, tmp_path / "stereo.mp3", "--language=en", "--device=cpu")
    assert words(found) == expected


def test_wrong_files_and_tasks_are_refused():
    assert "test_media.py: not a WAV" in refusal("transcribe", WHISPER, __file__)
    assert "code `xx`" in refusal("transcribe", WHISPER, SPEECH, "--language=xx")
    assert "cannot transcribe" in refusal("transcribe", RESNET, SPEECH)
    assert "cannot classify" in refusal("classify", WHISPER, SPEECH)
    assert "speech.ogg" in refusal("classify", RESNET, SPEECH, "--device=cpu")
