"""Watches a session without a debugger."""

import onnxruntime

from tests.support import Collector
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.onnx.adapter import create_decorator


def session_of(model, **settings):
    options = onnxruntime.SessionOptions()
    for name, value in {"intra_op_num_threads": 1, "log_severity_level": 4, **settings}.items():
        setattr(options, name, value)
    return onnxruntime.InferenceSession(model, options)


def watched(session, plan=None, **attachment):
    """The wrapped session, and the list that its runs go to."""
    collector = Collector(plan)
    return create_decorator(None).decorate(session, Attachment(collector, **attachment)), collector.runs


def trace(session, feed, plan=None):
    """One run, which must agree with the real one."""
    wrapped, runs = watched(session, plan)
    wrapped.run(None, feed)
    assert runs[0].watched
    assert runs[0].disagreement is None
    return runs[0]


def value(run, name):
    return run.named(name)[-1].value()
