"""The built-in rules, one to a file. A file is named for its rule, and gives the rule's class as `RULE`."""

from importlib import import_module
from importlib.util import find_spec

from tfdbg_cli.analysis.audit.rule import Rule

# In the order of the manual, and of an answer's findings.
NAMES = (
    "never-learns",
    "stale-gradients",
    "wrong-mode",
    "double-activation",
    "broadcast-loss",
    "lost-updates",
    "label-shift",
    "future-leak",
    "samples-mix",
    "weights-not-loaded",
    "repeated-randomness",
    "lossy-cast",
    "discarded-result",
    "index-out-of-range",
    "graph-kept",
    "replicas-drift",
    "same-data",
)


def built_in_rules() -> list[type[Rule]]:
    modules = [f"{__name__}.{name.replace('-', '_')}" for name in NAMES]
    return [import_module(module).RULE for module in modules if find_spec(module)]
