"""Where runtimes and debug URL schemes plug in, by `register_factory` or by an entry point."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar
from urllib.parse import urlsplit

from tfdbg_cli.core.errors import BadArguments, Unsupported, describe_exception

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from tfdbg_cli.core.protos.debug_pb2 import DebugOptions

Factory = Callable[[Any], Any]


class _Registry:
    """The state is in the class, since a plug-in registers before any debugger exists."""

    entry_point_group: ClassVar[str]
    _factories: ClassVar[dict[str, Factory]]
    # Our own factories are kept apart, so that loading them never replaces one that the user has registered.
    _built_in: ClassVar[Callable[[], Mapping[str, Factory]]] = dict

    def __init_subclass__(cls) -> None:
        cls._factories = {}

    @classmethod
    def register_factory(cls, key: str, factory: Factory) -> None:
        """`factory(options)` makes the object. A later factory for the same key replaces the earlier."""
        if not callable(factory):
            raise TypeError(f'The factory for "{key}" is not callable.')
        cls._factories[key] = factory

    @classmethod
    def _keys(cls) -> list[str]:
        return list(dict.fromkeys([*cls._factories, *cls._built_in(), *cls._entry_points()]))

    @classmethod
    def _entry_points(cls) -> dict[str, EntryPoint]:
        from importlib.metadata import entry_points

        return {point.name: point for point in entry_points(group=cls.entry_point_group)}

    @classmethod
    def _find(cls, key: str) -> Factory | None:
        factory = cls._factories.get(key) or cls._built_in().get(key)
        if factory is None and (point := cls._entry_points().get(key)):
            try:
                factory = cls._factories[key] = point.load()
            except Exception as error:
                raise Unsupported(f'The plug-in for "{key}" failed to load: {describe_exception(error)}') from error
        return factory


class DebugGraphDecoratorRegistry(_Registry):
    """Factories of adapters, by the name of the runtime's top-level package."""

    entry_point_group = "tfdbg.runtimes"

    @classmethod
    def create_decorator(cls, options: DebugOptions | None = None, runtime: str = "onnxruntime") -> Any:
        factory = cls._find(runtime)
        if factory is None:
            raise Unsupported(
                f'No adapter for the runtime "{runtime}". Install a package that has it as a {cls.entry_point_group} '
                f"entry point, or call register_factory. Those known are {', '.join(cls._keys())}."
            )
        return factory(options)


class DebuggerStateRegistry(_Registry):
    """Factories of the states that publish runs, by the scheme of the debug URL."""

    entry_point_group = "tfdbg.debug_urls"

    @classmethod
    def create_state(cls, options: DebugOptions) -> Any:
        """A bare path, or no URL at all, counts as `file`."""
        urls = [url for watch in options.debug_tensor_watch_opts for url in watch.debug_urls]
        schemes = {urlsplit(url).scheme if "://" in url else "file" for url in urls} or {"file"}
        if len(schemes) > 1:
            raise BadArguments(f"One state serves one URL scheme, and these watches have {', '.join(sorted(schemes))}.")
        (scheme,) = schemes
        factory = cls._find(scheme)
        if factory is None:
            raise Unsupported(
                f"Nothing publishes to {scheme}:// URLs. Install a package that gives fsspec this scheme or has it as "
                f"a {cls.entry_point_group} entry point, or call register_factory."
            )
        return factory(options)
