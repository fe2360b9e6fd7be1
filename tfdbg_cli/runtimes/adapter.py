"""What the layers above know of a runtime."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from tfdbg_cli.trace.control import Observer
from tfdbg_cli.trace.run import Runtime


@dataclass(frozen=True)
class Attachment:
    observer: Observer
    optimize: bool = True  # false turns the runtime's fused kernels off, for the program's own run too


class GraphDecorator(ABC):
    """Instruments one runtime's programs, so that an observer hears of each run."""

    runtime: Runtime

    @abstractmethod
    def decorate(self, target: Any, attachment: Attachment) -> Any:
        """An object that behaves as the target does, and takes new attributes; the target is left as it was.

        Each call of it is one run. Raises Unsupported for a target that the runtime does not know.
        """

    def install(self, attachment: Attachment) -> AbstractContextManager[None]:
        """Watch every use of the runtime while the block lasts, and leave no patch behind.

        Entered just after the runtime is imported. On leaving, finish any run that is still open, as failed if
        the exception that leaves the block came from one of its ops.
        """
        return nullcontext()
