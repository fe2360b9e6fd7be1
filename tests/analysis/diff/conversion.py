"""Converts a model with ONNX Runtime's float16 converter, and runs it where float16 is not widened."""

import copy

import numpy as np
from onnx.reference import ReferenceEvaluator


def to_float16(model, keep=()):
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    converted = OnnxModel(
        convert_float_to_float16(copy.deepcopy(model), keep_io_types=True, node_block_list=list(keep))
    )
    converted.remove_cascaded_cast_nodes()
    converted.topological_sort()
    return converted.model


def float16_error(model, feed, keep):
    """Relative, of the first output; infinite if that is not finite."""
    with np.errstate(all="ignore"):
        wanted, got = (ReferenceEvaluator(each).run(None, feed)[0] for each in (model, to_float16(model, keep)))
    return float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted)) if np.isfinite(got).all() else np.inf
