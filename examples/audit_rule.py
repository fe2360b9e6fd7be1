"""A rule for `tfdbg audit`, as another package would add it. That package's pyproject.toml says:

[project.entry-points."tfdbg.audit_rules"]
single-class-softmax = "audit_rule:SingleClassSoftmax"
"""

from tfdbg_cli.plugin import Manual, OpKind, Place, Rule


class SingleClassSoftmax(Rule):
    name = "single-class-softmax"
    manual = Manual(
        summary="A softmax runs along an axis of one element.",
        explanation="It always gives 1, so no gradient passes through it.",
        wrong="probability = logit.softmax(-1)",
        right="probability = logit.sigmoid()",
    )

    def node_finished(self, run, execution):
        node = execution.node
        if run.kind != "training" or node.kind is not OpKind.SOFTMAX or node.phase != "forward" or not node.axes:
            return
        shape = execution.inputs[0].shape
        if all(shape[axis] == 1 for axis in node.axes):
            self.report(
                "This softmax has only one element to choose from, so it always gives 1.",
                f"Its input has the shape {list(shape)}.",
                "Use a sigmoid, or give the layer one output for each class.",
                [Place.of(execution, "the softmax")],
            )
