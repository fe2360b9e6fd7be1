"""Real models and feeds for them. Each is fetched once, into the user's cache."""

import subprocess
import sys
import tempfile
import zipfile
from functools import cache
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

SILERO_VERSION = "6.3"


def _from_hub(repository, file):
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(repository, file)
    return Path(cached if isinstance(cached, str) else hf_hub_download(repository, file))


@cache
def minilm():
    return _from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


@cache
def minilm_int8():
    return _from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")


@cache
def piper():
    return _from_hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")


@cache
def silero():
    """Silero VAD, taken out of its makers' wheel. The wheel is not installed, since it would bring in torch."""
    path = user_cache_path("tfdbg-tests", ensure_exists=True) / f"silero_vad-{SILERO_VERSION}.onnx"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            download = ["download", "--quiet", "--no-deps", "--only-binary", ":all:", "--dest", folder]
            subprocess.run([sys.executable, "-m", "pip", *download, f"silero-vad=={SILERO_VERSION}"], check=True)
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                Path(wheel.extract("silero_vad/data/silero_vad.onnx", folder)).replace(path)
    return path


def minilm_feed(batch=1, length=128):
    """Token ids whose last quarter is padding. The int8 model takes the same feed."""
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    mask = np.ones_like(ids)
    ids[:, length - length // 4 :] = mask[:, length - length // 4 :] = 0
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def piper_feed(length=12, noise=True):
    """Without noise, the voice's random ops are multiplied by 0 and every run gives the same sound."""
    return {
        "input": np.random.default_rng(0).integers(3, 60, (1, length)),
        "input_lengths": np.array([length]),
        "scales": np.array([0.667, 1, 0.8] if noise else [0, 1, 0], np.float32),
    }


def silero_feed():
    audio = np.sin(np.arange(576, dtype=np.float32) / 6)[None] / 2
    return {"input": audio, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
