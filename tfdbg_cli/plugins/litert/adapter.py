"""Meets a program's calls of LiteRT: through a wrapper, or by patching the classes for an unedited script.

Every `import tensorflow` under tfdbg installs this adapter, so the rest of the plug-in loads only when it is used.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any

from tfdbg_cli.plugin import (
    RuntimeAdapter,
    Unseen,
    Unsupported,
    Wrapper,
    drive,
    patch_function,
    report_unseen,
)
from tfdbg_cli.plugins.litert import internals
from tfdbg_cli.plugins.litert.runtime import RUNTIME
from tfdbg_cli.plugins.op_graph import Function, own_calls, program_calls_only

_COMPILED_MODEL = Unseen(
    "the runs of LiteRT's CompiledModel",
    "LiteRT's CompiledModel is not watched. To watch the model, run it on an Interpreter, or give tfdbg its file.",
    cut_short=True,
)


class _Methods:
    """Stand-ins for LiteRT's methods. Each takes the original method, and then that method's own arguments."""

    def __init__(self, attachment: Any) -> None:
        self._attachment = attachment

    def construct(self, original: Function, interpreter: Any, /, *args: Any, **kwargs: Any) -> None:
        from tfdbg_cli.plugins.litert.sources import note_path

        bound = inspect.signature(original).bind(interpreter, *args, **kwargs)
        module = internals.module_of(interpreter)
        if module and not self._attachment.optimize:
            bound.arguments["experimental_op_resolver_type"] = module.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        original(*bound.args, **bound.kwargs)
        if path := bound.arguments.get("model_path"):
            note_path(interpreter, path)

    def invoke(self, original: Function, interpreter: Any) -> None:
        from tfdbg_cli.plugins.litert.program import InvokeCall
        from tfdbg_cli.plugins.litert.sources import program_of

        program, real = program_of(interpreter), []

        def invoke() -> Any:
            original(interpreter)
            real.append(program.read(interpreter, program.outputs))
            return real[0]

        try:
            inputs = program.read(interpreter, program.inputs)
        except ValueError:  # the tensors are not allocated, which the call says in its own words
            with own_calls():
                original(interpreter)
            raise
        results = drive(InvokeCall(program, interpreter, inputs, invoke), self._attachment.observer)
        if not (real and results is real[0]):  # the user has injected a value, and the program reads its results later
            for name, value in results.items():
                interpreter.set_tensor(program.outputs[name].index, value)

    def call_signature(self, original: Function, runner: Any, /, **inputs: Any) -> Any:
        from tfdbg_cli.plugins.litert.program import InvokeCall
        from tfdbg_cli.plugins.litert.sources import program_of

        program, call = program_of(runner), partial(original, runner, **inputs)
        if inputs.keys() != program.inputs.keys():  # the call says so in its own words
            with own_calls():
                return call()
        interpreter = internals.interpreter_and_subgraph(runner)[0]
        return drive(InvokeCall(program, interpreter, inputs, call), self._attachment.observer)

    def run_compiled(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        report_unseen(_COMPILED_MODEL)
        return original(*args, **kwargs)


class WatchedInterpreter(Wrapper):
    def invoke(self) -> None:
        _Methods(self._attachment).invoke(type(self._target).invoke, self._target)

    def get_signature_runner(self, signature_key: str | None = None) -> "WatchedRunner":
        return WatchedRunner(self._target.get_signature_runner(signature_key), self._attachment)


class WatchedRunner(Wrapper):
    def __call__(self, /, **inputs: Any) -> Any:
        return _Methods(self._attachment).call_signature(type(self._target).__call__, self._target, **inputs)


class LiteRtAdapter(RuntimeAdapter):
    runtime = RUNTIME

    def __init__(self, module: str) -> None:
        self._module = import_module(module)

    def decorate(self, target: Any, attachment: Any) -> Wrapper:
        from tfdbg_cli.plugins.litert.sources import program_of

        module = internals.module_of(target)
        if module is None:
            kind = type(target).__name__
            raise Unsupported(f"tfdbg wraps LiteRT's Interpreter and SignatureRunner, but not its {kind}.")
        program_of(target)  # looks for its file now, before the program can delete it
        return (WatchedInterpreter if isinstance(target, module.Interpreter) else WatchedRunner)(target, attachment)

    @contextmanager
    def install(self, attachment: Any) -> Iterator[None]:
        methods, module = _Methods(attachment), self._module
        patches: list[tuple[type, str, Function]] = [(module.Interpreter, "__init__", methods.construct)]
        patches.append((module.Interpreter, "invoke", methods.invoke))
        patches.append((module.SignatureRunner, "__call__", methods.call_signature))
        if module.__name__ == internals.STANDALONE:
            compiled = import_module("ai_edge_litert.compiled_model").CompiledModel
            patches += [(compiled, name, methods.run_compiled) for name in ("run_by_name", "run_by_index")]
        with ExitStack() as undo:
            for owner, name, stand_in in patches:
                patch_function(undo, owner, name, program_calls_only(stand_in))
            yield
