"""Watches every runtime that a program imports, for as long as a block lasts."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING

from tfdbg_cli.app.plugins import DebugGraphDecoratorRegistry, watchable_modules
from tfdbg_cli.core.errors import TfdbgError
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.patching import Function, patch_function

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess

_SPAWNED = "tfdbg: a spawned process runs unwatched. Start each worker under tfdbg, or use tfdbg_cli.debug() inside it."

_active: list[Attachment] = []


def active_attachment() -> Attachment | None:
    """The attachment that is watching the whole program, if any. A `wrap` inside that program must share it."""
    return _active[-1] if _active else None


@contextmanager
def watching_all_runtimes(attachment: Attachment) -> Iterator[None]:
    from multiprocessing.process import BaseProcess  # imported here, so that a model or a recording opens sooner

    modules = watchable_modules()
    with ExitStack() as installed:

        def install(module: str) -> None:
            package = modules[module]
            try:
                installed.enter_context(DebugGraphDecoratorRegistry.create_decorator(None, package).install(attachment))
            except TfdbgError as error:
                warnings.warn(f"tfdbg: {package} runs unwatched. {error}", stacklevel=1)

        finder = _PostImportHook({module for module in modules if module not in sys.modules}, install)
        _active.append(attachment)
        installed.callback(_active.remove, attachment)
        patch_function(installed, BaseProcess, "start", _warn_on_spawn)
        sys.meta_path.insert(0, finder)
        installed.callback(sys.meta_path.remove, finder)
        for module in [module for module in modules if module not in finder.awaited]:
            install(module)
        yield


def _warn_on_spawn(start: Function) -> Function:
    """Warn that a spawned process is not watched. Daemons, such as a data loader's workers, seldom run the model."""

    def start_and_warn(process: "BaseProcess") -> None:
        start(process)
        if not process.daemon and getattr(vars(process)["_popen"], "method", "fork") != "fork":
            warnings.warn(_SPAWNED, stacklevel=2)

    return start_and_warn


class _PostImportHook(MetaPathFinder):
    """Calls `imported` just after the program imports one of the awaited modules.

    Importing a framework ourselves would cost seconds, and would happen before the script has set its environment.
    """

    def __init__(self, awaited: set[str], imported: Callable[[str], None]) -> None:
        self.awaited = awaited
        self._imported = imported

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in self.awaited:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(fullname, path, target) for finder in others)), None)
        if spec is None or spec.loader is None or spec.origin is None:
            return spec
        loader, execute = spec.loader, spec.loader.exec_module

        def execute_then_report(module: ModuleType) -> None:
            delattr(loader, "exec_module")
            execute(module)
            if self in sys.meta_path and fullname in self.awaited:
                self.awaited.remove(fullname)
                self._imported(fullname)

        loader.exec_module = execute_then_report  # type: ignore[method-assign]
        return spec
