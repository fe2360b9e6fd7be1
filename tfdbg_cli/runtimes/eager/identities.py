"""Maps natives to Tensors, for a framework whose natives are never written to."""

from functools import partial
from typing import Any
from weakref import ref

from tfdbg_cli.runtimes.eager.builder import RunBuilder
from tfdbg_cli.runtimes.links import NonfiniteLink
from tfdbg_cli.trace.model import Tensor


class Identities:
    """Finds the Tensor of an immutable native by its identity, and keeps no native alive."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[ref[Any], Tensor | NonfiniteLink]] = {}

    def get(self, native: Any) -> Tensor | NonfiniteLink | None:
        """Its Tensor in this run, or the link that an earlier run left."""
        entry = self._known.get(id(native))
        return entry[1] if entry and entry[0]() is native else None

    def set(self, native: Any, tensor: Tensor | NonfiniteLink) -> None:
        key = id(native)
        self._known[key] = ref(native, partial(self._known.pop, key)), tensor

    def finish(self, builder: RunBuilder) -> None:
        """Finish the builder's run. Only the links of the natives that are still alive are remembered."""
        entries = dict(self._known)
        self._known.clear()
        links = builder.finish(known for _, known in entries.values() if isinstance(known, Tensor))
        for key, (native, known) in entries.items():
            if (link := links.get(known) if isinstance(known, Tensor) else known) and native() is not None:
                self._known[key] = native, link
