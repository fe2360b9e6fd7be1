import linecache

import jax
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


def first_origin(runs):
    findings = [finding for finding in map(find_fault, runs) if finding.is_fault]
    return findings[0].origins[0] if findings else None


def source_line(origin):
    frame = origin.execution.node.location()
    return linecache.getline(frame.file, frame.line)
