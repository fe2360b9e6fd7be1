"""Turns off Grappler's rewrites and oneDNN, for `--no-optimize`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from tfdbg_cli.runtimes.tensorflow import internals
from tfdbg_cli.runtimes.tensorflow.internals import (
    ConfigProto,
)


@contextmanager
def without_rewrites() -> Iterator[None]:
    """Functions that are called inside the block run with every rewrite off."""
    eager = internals.eager_context()
    own = eager.function_call_options
    config = unoptimized(tf.compat.v1.ConfigProto.FromString(own.config_proto_serialized))
    eager.function_call_options = internals.FunctionCallOptions(own.executor_type, config)
    try:
        yield
    finally:
        eager.function_call_options = own


def unoptimized(config: ConfigProto) -> ConfigProto:
    """A copy of a session's or a function's config, with every rewrite off."""
    copy = tf.compat.v1.ConfigProto()
    copy.CopyFrom(config or internals.eager_context().config)
    copy.graph_options.rewrite_options.disable_meta_optimizer = True
    copy.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    return copy


def rewrites_are_off(config: ConfigProto) -> bool:
    return bool(config.graph_options.rewrite_options.disable_meta_optimizer)


def turn_onednn_off() -> bool:
    """Returns whether it is now off. TensorFlow reads its environment variable only once, so we restore that."""
    previous = os.environ.get("TF_ENABLE_ONEDNN_OPTS")
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
    try:
        return not internals.is_onednn_on()
    finally:
        if previous is None:
            del os.environ["TF_ENABLE_ONEDNN_OPTS"]
        else:
            os.environ["TF_ENABLE_ONEDNN_OPTS"] = previous
