"""Generates and embeds text."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from . import _native
from .compiler import Path

# A user's message, or a chat of {"role": ..., "content": ...}.
Prompt: TypeAlias = str | Sequence[Mapping[str, str]]


class Settings(TypedDict, total=False):
    """How a reply is made. What is left out follows the model's own advice."""

    # Continues a string as it is, with no chat template.
    raw: bool
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    seed: int
    stop: str | Sequence[str]


class LanguageModel:
    """A GGUF file, a folder of safetensors, a Hugging Face name or a .kiln file.

    Any number of threads may generate at once, and up to `sequences` of them share each step.
    `kv_cache` is "f16", "bf16", "q8_0" or "q4_0", or one for keys and one for values: "q8_0,q4_0".
    """

    def __init__(
        self,
        model: Path,
        *,
        device: str = "auto",
        threads: int | None = None,
        context: int | None = None,
        sequences: int = 1,
        kv_cache: str | None = None,
    ) -> None:
        source = _native.Source.open(os.fspath(model), context, sequences, [], kv_cache)
        self._engine = _native.Engine(source, _native.Loader(device, threads, None))

    def stream(self, prompt: Prompt, **settings: Unpack[Settings]) -> Iterator[str]:
        """The reply, piece by piece. Dropping the iterator stops the work."""
        given: dict[str, object] = dict.fromkeys(Settings.__annotations__)
        if unknown := settings.keys() - given.keys():
            raise TypeError(f"unknown settings: {sorted(unknown)}")
        stop = settings.get("stop", ())
        given.update(settings, stop=[stop] if isinstance(stop, str) else stop)
        chat: str | list[tuple[str, str]]
        if isinstance(prompt, str):
            chat = prompt if settings.get("raw") else [("user", prompt)]
        else:
            chat = [(message["role"], message["content"]) for message in prompt]
        return self._pieces(self._engine.submit(chat, given))

    def _pieces(self, reply: _native.Reply) -> Iterator[str]:
        # As a method, this keeps the engine alive until the reply has been read.
        yield from filter(None, iter(reply.read, None))

    def generate(self, prompt: Prompt, **settings: Unpack[Settings]) -> str:
        """The whole reply."""
        return "".join(self.stream(prompt, **settings))


class Embedder:
    """Turns texts into vectors, pooled and normalized as the model's files say."""

    def __init__(
        self,
        model: Path,
        *,
        device: str = "auto",
        threads: int | None = None,
        context: int | None = None,
    ) -> None:
        source = _native.Source.open(os.fspath(model), context, 1, [], None)
        self._embedder = _native.Embedder(source, _native.Loader(device, threads, None))

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """A row for each text."""
        return self._embedder.embed(texts).reshape(-1, self._embedder.width)
