"""Watches every runtime that a program imports, for as long as a block lasts."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from tfdbg_cli.app.launcher.children import note_children
from tfdbg_cli.app.plugins import ONE_THREAD_ONLY, adapter_for, results_only_adapter, watchable_modules
from tfdbg_cli.app.ranks.job import current_job
from tfdbg_cli.app.ranks.monitor import runtime_imported
from tfdbg_cli.runtimes.adapter import Attachment

_active: list[Attachment] = []


def active_attachment() -> Attachment | None:
    """The attachment that is watching the whole program, if any. A `wrap` inside that program must share it."""
    return _active[-1] if _active else None


@contextmanager
def watching_all_runtimes(attachment: Attachment) -> Iterator[None]:
    modules = watchable_modules()
    with ExitStack() as installed:

        def install(module: str) -> None:
            package = modules[module]
            if job := current_job():
                runtime_imported(package, installed, job.share_store)
            try:
                installed.enter_context(adapter_for(package).install(attachment))
            except Exception as error:  # it would otherwise come out of the program's own `import`
                installed.enter_context(results_only_adapter(package, error).install(attachment))

        finder = _PostImportHook({module for module in modules if module not in sys.modules}, install)
        _active.append(attachment)
        installed.callback(_active.remove, attachment)
        note_children(installed, lambda: any(package in sys.modules for package in ONE_THREAD_ONLY))
        sys.meta_path.insert(0, finder)
        installed.callback(sys.meta_path.remove, finder)
        for module in [module for module in modules if module not in finder.awaited]:
            install(module)
        yield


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
