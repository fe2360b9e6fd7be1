"""The ways into the debugger from Python."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tfdbg_cli.app.launcher.hooks import active_attachment, watching_all_runtimes
from tfdbg_cli.app.plugins import adapter_for, runtime_of, runtime_of_call
from tfdbg_cli.app.session import Options, Session
from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.core.protos.debug_pb2 import DebugOptions
from tfdbg_cli.runtimes.adapter import Attachment, DebuggerMethods, FunctionWrapper, Wrapper


def wrap(
    target: Any,
    stop: str = "start",
    ui: str = "auto",
    commands: Sequence[str] | None = None,
    *,
    debug_options: DebugOptions | None = None,
    strict: bool = False,
    optimize: bool = True,
    ignore: Sequence[str] = (),
    runtime: str | None = None,
    light: bool = False,
    attach: bool = True,
    wait: str | float | None = None,
) -> Any:
    """An object that behaves as `target` does, and opens the debugger when it is run.

    `target` is an ONNX Runtime or TensorFlow session, a PyTorch module, a Keras model, a TVM virtual machine or a
    function. `stop="fault"` runs at full speed until a result is faulty, and `stop="spike"` also until the loss or the
    gradient norm leaves its band. With `light`, the program runs natively and only a faulty step is traced, by a
    replay. With `strict`, a NaN that reaches no result is a fault too. `commands` run before any that are typed.
    `runtime` names the adapter, if the target's type does not tell which. `attach=False` makes no socket for
    `tfdbg attach`. With no terminal, `wait`, such as "2h", holds a stop that long for somebody to attach.
    """
    options = Options(
        stop, ui, commands, debug_options, strict, optimize, ignore, light=light, attach=attach, wait=wait
    )
    return decorate(target, active_attachment() or Session(options).attach(), runtime, debug_options)


def decorate(
    target: Any, attachment: Attachment, runtime: str | None = None, debug_options: DebugOptions | None = None
) -> Any:
    """Wrap a target with its runtime's adapter, which reports its runs to the attachment."""
    if isinstance(target, Wrapper):  # already wrapped, as when a notebook's cell is run again
        target = target._target
    runtime = runtime or runtime_of(target)
    if runtime:
        return adapter_for(runtime, debug_options).decorate(target, attachment)
    if callable(target):
        return _Function(target, attachment)
    raise Unsupported(
        f"tfdbg has no adapter for {type(target).__module__}.{type(target).__qualname__}. "
        "Wrap a session, a module or a function, or install a package that adds its runtime."
    )


@contextmanager
def debug(
    stop: str = "start",
    ui: str = "auto",
    commands: Sequence[str] | None = None,
    *,
    debug_options: DebugOptions | None = None,
    strict: bool = False,
    optimize: bool = True,
    ignore: Sequence[str] = (),
    light: bool = False,
    attach: bool = True,
    wait: str | float | None = None,
) -> Iterator[DebuggerMethods]:
    """Debug all that runs inside the block, as `tfdbg script.py` would. The arguments are those of `wrap`."""
    if attachment := active_attachment():
        yield Wrapper(None, attachment)
        return
    options = Options(
        stop, ui, commands, debug_options, strict, optimize, ignore, light=light, attach=attach, wait=wait
    )
    session = Session(options)
    session.debugger.sees_whole_program = True
    attachment = session.attach()
    try:
        with watching_all_runtimes(attachment):
            yield Wrapper(None, attachment)
        session.program_ended()
    finally:
        session.close()


class _Function(FunctionWrapper):
    """Wraps a plain function. Its runtime is not known until the first call shows its arguments."""

    def __init__(self, function: Callable[..., Any], attachment: Attachment) -> None:
        super().__init__(function, attachment)
        self._decorated: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._decorated is None:
            self._decorated = decorate(self._target, self._attachment, runtime_of_call(self._target, (args, kwargs)))
        return self._decorated(*args, **kwargs)
