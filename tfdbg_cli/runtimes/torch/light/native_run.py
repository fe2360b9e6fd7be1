"""The Run of a step that is not traced. One is made at every step, so it builds only what someone asks for."""

from collections.abc import Callable
from dataclasses import MISSING, fields
from typing import Any

from tfdbg_cli.runtimes.torch.capture.names import NamedNatives
from tfdbg_cli.runtimes.torch.capture.storage import StorageTable, TorchTensor
from tfdbg_cli.trace.model import Role, Tensor
from tfdbg_cli.trace.run import Graph, Run, Runtime

Naming = Callable[[], NamedNatives]

_FACTORIES = {field.name: field.default_factory for field in fields(Run) if field.default_factory is not MISSING}


class NativeRun(Run):
    """Its feeds and weights can be asked for only at its start, so that a run that is kept holds no tensor."""

    def __init__(self, runtime: Runtime, label: str, name_feeds: Naming, name_weights: Naming) -> None:
        self.runtime, self.label, self.light = runtime, label, True
        self.name_feeds, self.name_weights = name_feeds, name_weights
        self.executions, self.results, self.notices, self.unseen = [], [], [], []

    def __getattr__(self, name: str) -> Any:
        if name not in _FACTORIES:
            raise AttributeError(name)
        made = vars(self)[name] = _stored(self.name_feeds(), Role.FEED) if name == "feeds" else _FACTORIES[name]()
        return made

    def load_graph(self) -> Graph:
        return Graph(weights=_stored(self.name_weights(), Role.WEIGHT))


def _stored(natives: NamedNatives, role: Role) -> dict[str, Tensor]:
    """Tensors that can be read and written for as long as the program keeps their memory."""
    table = StorageTable()
    found: dict[str, Tensor] = {}
    for name, native in natives:
        storage, layout = table.locate(native)
        tensor = found[name] = storage.current.setdefault(layout, TorchTensor(name, role, storage, layout))
        tensor.write = tensor.overwrite
    return found
