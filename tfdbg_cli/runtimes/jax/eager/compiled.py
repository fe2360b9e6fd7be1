"""Shows `diff` a jitted function that is called inside an eager run, as under `jax.grad`, and so is no run itself."""

from collections.abc import Sequence
from dataclasses import replace

import jax

from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.compiled.graph import COMPILED_CODE, Listener, active_listener
from tfdbg_cli.runtimes.eager.identities import Identities
from tfdbg_cli.runtimes.graph.driver import drive
from tfdbg_cli.runtimes.jax.arrays import Native
from tfdbg_cli.runtimes.jax.graph.call import JitCall
from tfdbg_cli.runtimes.jax.internals import Dispatch
from tfdbg_cli.runtimes.jax.training.figures import Figures
from tfdbg_cli.trace.control import Level, Plan
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.run import Run


class _Replaying:
    """An observer that only asks for a replay, which the driver then hands to the listener."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def run_starting(self, run: Run) -> Plan:
        return Plan(Level.VALUES)

    def node_finished(self, run: Run, execution: Execution) -> None:
        pass

    def run_finished(self, run: Run) -> None:
        for unseen in run.unseen:
            self._listener.missed(unseen)


def compare_inner_call(dispatch: Dispatch, results: Sequence[Native]) -> None:
    """Call after the function has run. It does nothing unless `diff` is listening."""
    if (listener := active_listener()) is None:
        return
    if any(dispatch.donated):
        listener.missed(Unseen(COMPILED_CODE, f"{dispatch.name} deleted its donated arguments inside an eager call."))
        return
    if dispatch.function is None:  # grad or vmap has rewritten it, and left only flat lists
        names = [f"input_{position}" for position in range(len(dispatch.arguments))]
        arguments, outputs = jax.tree.structure((tuple(dispatch.arguments), {})), jax.tree.structure(list(results))
        dispatch = replace(dispatch, argument_names=names, argument_tree=arguments, result_tree=outputs)
    observer = _Replaying(listener)
    drive(JitCall(replace(dispatch, run=lambda: results), Identities(), Attachment(observer), Figures()), observer)
