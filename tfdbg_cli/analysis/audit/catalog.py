"""Every rule: the built-in ones, and those that other packages add through an entry point."""

from tfdbg_cli.analysis.audit.rule import Manual, Rule
from tfdbg_cli.analysis.audit.rules import built_in_rules
from tfdbg_cli.core.errors import describe_exception
from tfdbg_cli.core.unseen import Unseen

ENTRY_POINT_GROUP = "tfdbg.audit_rules"


def all_rules() -> tuple[dict[str, type[Rule]], list[Unseen]]:
    """The rules by name, and the entry points that gave none."""
    from importlib.metadata import entry_points  # slow to load

    rules, broken = {rule.name: rule for rule in built_in_rules()}, []
    for point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            rule = point.load()
            if not (isinstance(rule, type) and issubclass(rule, Rule) and isinstance(rule.manual, Manual)):
                raise TypeError(f"{point.value} is not a subclass of Rule with a Manual")
            if rules.setdefault(rule.name, rule) is not rule:
                raise ValueError(f"another rule is named {rule.name}")
        except Exception as error:
            broken.append(Unseen(point.name, f"The rule {point.name} failed to load: {describe_exception(error)}"))
    return rules, broken
