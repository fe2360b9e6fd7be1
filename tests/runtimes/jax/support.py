import linecache

import jax
import numpy as np
import pytest

from tests.support import Collector
from tfdbg_cli.analysis.origin.search import find_fault
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.jax.adapter import create_decorator
from tfdbg_cli.trace.control import Level, Plan

needs_profiler = pytest.mark.skipif(jax.__version_info__ < (0, 6, 2), reason="JAX hands back no profile")
needs_recent_jax = pytest.mark.skipif(jax.__version_info__ < (0, 8), reason="the test uses names of a later JAX")


def watch(function, plan=None):
    """The function as `wrap` gives it, and the list that its runs go to."""
    collector = Collector(plan)
    return create_decorator(None).decorate(function, Attachment(collector)), collector.runs


def runs_of(program, level=Level.CHECK, **plan):
    """The runs of a function that stands for an unedited script."""
    collector = Collector(Plan(level, **plan))
    with create_decorator(None).install(Attachment(collector)):
        program()
    return collector.runs


def watched_lightly(program, level=Level.CHECK):
    """A program's result and its runs, with their health figures. A higher level traces every op all the same."""
    collector = Collector(Plan(level))
    with create_decorator(None).install(Attachment(collector, light=level is Level.CHECK)):
        return program(), collector.runs


def assert_same_bits(one, other):
    assert [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(one)] == [
        np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(other)
    ]


def first_origin(runs):
    findings = [finding for finding in map(find_fault, runs) if finding.is_fault]
    return findings[0].origins[0] if findings else None


def source_line(origin):
    frame = origin.execution.node.location()
    return linecache.getline(frame.file, frame.line)
