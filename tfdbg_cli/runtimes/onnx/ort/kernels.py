"""Loads one-node models into ONNX Runtime, on the providers of the program's own session."""

import os
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from onnx import ModelProto
from onnxruntime import InferenceSession

from tfdbg_cli.runtimes.onnx import internals
from tfdbg_cli.runtimes.onnx.ort.session import UNOPTIMIZED, OwnSession, new_options, providers_of, session_like
from tfdbg_cli.runtimes.onnx.ort.values import needs_ml_dtypes, run_values
from tfdbg_cli.runtimes.onnx.replay.kernels import Loader
from tfdbg_cli.trace.model import Compute
from tfdbg_cli.trace.values import Value, aligned_empty

Shape = tuple[int, ...]

_LARGE_BYTES = 512 << 10
_MOST_SHAPES = 256
# Every session has its own pool of threads, so only ops that gain much from one get it, and a small one.
_MOST_THREADS = 4
_THREADED = ("MatMul", "Gemm", "Conv", "Attention", "Einsum", "LSTM", "GRU")
_BUILT_IN_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")
# An arena would keep the largest output of each kind of node for ever.
_SETTINGS = {"graph_optimization_level": UNOPTIMIZED, "enable_cpu_mem_arena": False, "enable_mem_pattern": False}


def ort_loader(session: InferenceSession) -> Loader:
    def load(model: ModelProto) -> Compute:
        node = model.graph.node[-1]
        threaded = any(word in node.op_type for word in _THREADED)
        wanted = session.get_session_options().intra_op_num_threads or os.cpu_count() or 1
        threads = min(wanted, _MOST_THREADS) if threaded else 1
        if node.domain not in _BUILT_IN_DOMAINS:
            return _compute(session_like(session, model.SerializeToString(), {}, True, **_SETTINGS))
        options = new_options(intra_op_num_threads=threads, **_SETTINGS)
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        providers = providers_of(session, one_node=True)
        return _compute(OwnSession(model.SerializeToString(), options, providers, enable_fallback=0))

    return load


def _compute(session: InferenceSession) -> Compute:
    infos = (*session.get_inputs(), *session.get_outputs())
    if all(info.type.startswith("tensor(") and not needs_ml_dtypes(info.type) for info in infos):
        return _PlainKernel(session)
    inputs = [info.name for info in session.get_inputs()]
    return lambda values: run_values(session, None, dict(zip(inputs, values, strict=True)))


class _PlainKernel:
    """Runs a node whose inputs and outputs are all tensors of numpy's own dtypes.

    A large output is written to an array of ours, once its shape has been seen. glibc cannot reuse a freed block for
    one of ONNX Runtime's aligned allocations of the same size, so those would fill the heap with holes.
    """

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._run = internals.unchecked_run(session)
        self._inputs = [info.name for info in session.get_inputs()]
        self._outputs = [info.name for info in session.get_outputs()]
        self._large: dict[tuple[Shape, ...], list[tuple[Shape, np.dtype[np.generic]]]] = {}  # by the inputs' shapes

    def __call__(self, values: Sequence[Value]) -> Sequence[Value]:
        shapes = tuple([value.shape for value in values])
        if expected := self._large.get(shapes):
            with suppress(Exception):  # if the outputs have other shapes this time, or the node fails, run it plainly
                return self._run_into([aligned_empty(*layout) for layout in expected], values)
        results = self._run(self._outputs, dict(zip(self._inputs, values, strict=True)), None)
        if results and results[0].nbytes >= _LARGE_BYTES and not any(result.dtype.hasobject for result in results):
            if len(self._large) > _MOST_SHAPES:
                self._large.clear()
            self._large[shapes] = [(result.shape, result.dtype) for result in results]
        return results

    def _run_into(self, results: Sequence[Value], values: Sequence[Value]) -> Sequence[Value]:
        binding = self._session.io_binding()
        for name, value in zip(self._inputs, values, strict=True):
            binding.bind_cpu_input(name, value)
        for name, result in zip(self._outputs, results, strict=True):
            binding.bind_output(name, "cpu", 0, result.dtype, result.shape, result.ctypes.data)
        self._session.run_with_iobinding(binding)
        return results
