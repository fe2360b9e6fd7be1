"""Decides what an exception that ends a run says about that run."""

import re

import torch

from tfdbg_cli.core.errors import causes, describe_exception
from tfdbg_cli.core.scopes import thread_scopes
from tfdbg_cli.runtimes.torch.capture.failures import Refusal, refusal_behind
from tfdbg_cli.runtimes.torch.capture.operands import Operands
from tfdbg_cli.runtimes.torch.training.backward import BackwardTracer
from tfdbg_cli.runtimes.torch.training.results import Results
from tfdbg_cli.trace.model import Execution, Node, Phase

_ANOMALY = re.compile(r"Function '.*' returned nan values")


class Blame:
    """A run fails only if the exception came from torch. The program's own exceptions leave a notice."""

    def __init__(self, operands: Operands, backward: BackwardTracer, results: Results) -> None:
        self._operands, self._builder = operands, operands.builder
        self._backward, self._results = backward, results
        self._failed_op: Execution | None = None
        self._failed_scopes: tuple[int, str] | None = None  # an exception's identity, and where it was raised

    def op_raised(self, execution: Execution) -> None:
        self._failed_op = execution

    def module_raised(self, error: Exception) -> None:
        """Each module that the exception passes through calls this. The innermost one counts."""
        if not self._failed_scopes or self._failed_scopes[0] != id(error):
            self._failed_scopes = id(error), thread_scopes.prefix

    def explain(self, error: Exception) -> None:
        run, failed = self._builder.run, self._failed_op
        if failed and any(describe_exception(cause) == failed.error for cause in causes(error)):
            run.fail(error)
        elif _ANOMALY.match(str(error)) and self._results.use_last_nonfinite():
            run.notice(f"torch's anomaly detection then raised: {error}")
        elif (refusal := refusal_behind(error)) and (rejected := refusal.rejected_nans()):
            self._results.use_all(rejected)
            run.notice(f"{refusal.op} then rejected the NaN, and raised {type(error).__name__}.")
        elif refusal:
            self._add_refusal(refusal, error)
            run.fail(error)
        elif self._builder.started:
            run.notice(f"The program raised {describe_exception(error)}")
        self._failed_scopes = None

    def _add_refusal(self, refusal: Refusal, error: Exception) -> None:
        """The dispatcher never saw this call, so make up its execution."""
        scopes = self._failed_scopes[1] if self._failed_scopes and self._failed_scopes[0] == id(error) else ""
        in_backward = refusal.op == "backward"
        op = f"aten.{refusal.op}" if not in_backward and hasattr(torch.ops.aten, refusal.op) else refusal.op
        node = Node(self._builder.unique(scopes + refusal.op), op, stack=refusal.stack)
        node.phase = Phase.BACKWARD if in_backward else Phase.FORWARD
        if refusal.grad_node:
            node = self._backward.failed_node(refusal.grad_node)
        inputs = [self._operands.tensor(native) for native in refusal.operands]
        self._builder.add(Execution(node, inputs, error=describe_exception(error)), refusal.operands, [])

    def end_run(self) -> None:
        self._failed_op = None
