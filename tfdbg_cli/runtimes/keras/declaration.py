"""Declares the .keras format. The command line's parser imports this, so it stays light."""

from pathlib import Path
from typing import Any

from tfdbg_cli.runtimes.models import ModelFormat, RunnableModel


class _KerasFormat(ModelFormat):
    description = "a Keras model"
    suffixes = (".keras",)

    def load(self, target: Any, optimize: bool = True) -> RunnableModel:
        from tfdbg_cli.runtimes.keras.files import load_model

        return load_model(Path(target), optimize)


KERAS = _KerasFormat()
