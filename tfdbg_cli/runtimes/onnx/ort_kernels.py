"""Loads one-node models into ONNX Runtime, on the providers of the program's own session."""

import os
from collections.abc import Sequence
from typing import Any

from onnx import ModelProto

from tfdbg_cli.runtimes.onnx.kernels import Loader
from tfdbg_cli.runtimes.onnx.ort import UNOPTIMIZED, OwnSession, new_options, providers_of, session_like
from tfdbg_cli.runtimes.onnx.ort_values import is_exotic, run_values
from tfdbg_cli.trace.model import Compute
from tfdbg_cli.trace.values import Value

# Every session has its own pool of threads, so only ops that gain much from one get it, and a small one.
_MOST_THREADS = 4
_THREADED = ("MatMul", "Gemm", "Conv", "Attention", "Einsum", "LSTM", "GRU")
_BUILT_IN_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")
# An arena would keep the largest output of each kind of node for ever.
_SETTINGS = {"graph_optimization_level": UNOPTIMIZED, "enable_cpu_mem_arena": False, "enable_mem_pattern": False}


def ort_loader(session: Any) -> Loader:
    def load(model: ModelProto) -> Compute:
        node = model.graph.node[-1]
        threaded = any(word in node.op_type for word in _THREADED)
        wanted = session.get_session_options().intra_op_num_threads or os.cpu_count() or 1
        threads = min(wanted, _MOST_THREADS) if threaded else 1
        if node.domain not in _BUILT_IN_DOMAINS:
            return _compute(session_like(session, model.SerializeToString(), {}, **_SETTINGS))
        options = new_options(intra_op_num_threads=threads, **_SETTINGS)
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return _compute(OwnSession(model.SerializeToString(), options, providers_of(session), enable_fallback=0))

    return load


def _compute(session: Any) -> Compute:
    inputs = [info.name for info in session.get_inputs()]
    outputs = [info.name for info in session.get_outputs()]
    types = [info.type for info in (*session.get_inputs(), *session.get_outputs())]
    run = session._sess.run  # the checks of the Python class cost as much as a small op

    def compute_plain(values: Sequence[Value]) -> Sequence[Value]:
        results: Sequence[Value] = run(outputs, dict(zip(inputs, values, strict=True)), None)
        return results

    def compute_any(values: Sequence[Value]) -> Sequence[Value]:
        return run_values(session, outputs, dict(zip(inputs, values, strict=True)))

    return compute_plain if all(each.startswith("tensor(") and not is_exotic(each) for each in types) else compute_any
