"""A sentence-embedding model in ONNX form, from a folder or from Hugging Face."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from callgate.errors import ConfigError, needs_extra

# ONNX Runtime reports to Microsoft unless this is set before it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

with needs_extra("router"):
    import numpy as np
    import onnxruntime  # type: ignore[import-untyped, unused-ignore]
    import tokenizers

_MAX_TOKENS = 256
_TOKENIZER = "tokenizer.json"
_POOLING = "1_Pooling/config.json"
_GRAPHS = ("onnx/model.onnx", "model.onnx")
_WEIGHTS = ("onnx/model.onnx_data", "model.onnx_data")  # large models keep them beside the graph
_FILES = [_TOKENIZER, _POOLING, *_GRAPHS, *_WEIGHTS]


class Encoder:
    """Turns texts into vectors. Threads may share it."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        folder = _locate(source)
        graph = _graph(folder)
        if graph is None:
            raise ConfigError(
                f"The embedding model {str(source)!r} needs {_TOKENIZER} and {' or '.join(_GRAPHS)}. "
                'Use an ONNX export, such as "Xenova/all-MiniLM-L6-v2".'
            )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # a search must not take every core from the server around it
        try:
            self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
            self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / _TOKENIZER)).compile()
            self._first_token_only = _pools_first_token(folder)
            self._embed("Can this model embed text?")
        except Exception as error:  # neither library has a base class for its errors
            raise ConfigError(f"The embedding model in {folder} can't be loaded: {error}") from error
        self.identity = _identity(folder)

    def __call__(self, texts: list[str]) -> list[Any]:
        if len(texts) == 1:
            return [self._embed(texts[0])]
        # One text to a run: nothing is spent on padding, and a vector doesn't depend on its batch.
        with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
            return list(pool.map(self._embed, texts))

    def _embed(self, text: str) -> Any:
        truncation = tokenizers.Truncation(max_length=_MAX_TOKENS)
        ids = np.array([self._tokenizer.encode(text, padding=None, truncation=truncation).ids], np.int64)
        known = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        inputs = {wanted.name: known[wanted.name] for wanted in self._session.get_inputs()}
        outputs = self._session.run(None, inputs)
        for declared, output in zip(self._session.get_outputs(), outputs, strict=True):
            if declared.name == "sentence_embedding":
                return output[0]
        tokens = np.atleast_2d(outputs[0][0])
        return tokens[0] if self._first_token_only else tokens.mean(axis=0)


def _locate(source: str | os.PathLike[str]) -> Path:
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if not isinstance(source, str) or source.startswith((".", "~")) or folder.is_absolute():
        raise ConfigError(f"The embedding model's folder {str(folder)!r} doesn't exist.")
    return _download(source)


def _download(name: str) -> Path:
    with needs_extra("router"):
        from huggingface_hub import snapshot_download

    # A model that is here already costs no request, and doesn't change under a running service.
    with suppress(OSError, ValueError):
        folder = Path(snapshot_download(name, allow_patterns=_FILES, local_files_only=True))
        if _graph(folder):
            return folder
    try:
        return Path(snapshot_download(name, allow_patterns=_FILES))
    except Exception as error:  # the hub's own errors, and those of whichever HTTP client it uses
        raise ConfigError(
            f"The embedding model {name!r} is not a folder, and Hugging Face didn't supply it "
            f"({type(error).__name__}). Check the name and the network, or pass a folder that holds it."
        ) from error


def _graph(folder: Path) -> Path | None:
    if not (folder / _TOKENIZER).is_file():
        return None
    return next((folder / name for name in _GRAPHS if (folder / name).is_file()), None)


def _pools_first_token(folder: Path) -> bool:
    path = folder / _POOLING
    return path.is_file() and bool(json.loads(path.read_bytes()).get("pooling_mode_cls_token"))


def _identity(folder: Path) -> str:
    """By content, since a name or a folder may hold another model tomorrow."""
    parts = [f"{_MAX_TOKENS} tokens"]
    for name in _FILES:
        if (folder / name).is_file():
            with (folder / name).open("rb") as file:
                parts.append(hashlib.file_digest(file, "sha256").hexdigest())
    return " ".join(parts)
