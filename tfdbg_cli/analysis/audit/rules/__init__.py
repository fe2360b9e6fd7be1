"""The built-in rules, one to a file. A file is named for its rule, and gives the rule's class as `RULE`."""

from importlib import import_module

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
    return [import_module(f"{__name__}.{name.replace('-', '_')}").RULE for name in NAMES]
