"""What an audit rule is: a detector that hears every run of a job, and reports the mistakes that it can prove."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from textwrap import dedent
from typing import Any, ClassVar

from tfdbg_cli.analysis.audit.findings import AuditFinding, Place
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.run import Run


@dataclass(frozen=True)
class Manual:
    """A rule's entry in `help` and in the docs. The tests audit both programs that it describes.

    The wrong program is `before + wrong + after`, and the right one is `before + right + after`. Only `wrong` and
    `right` are shown. Each part is dedented, and `indent` is then put before the lines of those two.
    """

    summary: str  # one sentence, for the table of rules
    explanation: str  # a short paragraph: why it harms, how it is proved, and what looks the same but is correct
    wrong: str
    right: str
    before: str = ""
    after: str = ""
    indent: int = 0  # spaces, for code that sits inside a loop or a function that `before` opens
    ranks: int = 1  # the number of processes that the programs need

    def program(self, shown: str) -> str:
        """The whole program around `wrong` or `right`."""
        middle = [" " * self.indent + line for line in dedent(shown).strip("\n").split("\n")]
        return "\n".join([dedent(self.before).strip("\n"), *middle, dedent(self.after).strip("\n"), ""])


class Rule:
    """Looks for one kind of mistake. A subclass sets `name` and `manual`, and overrides the methods that it needs.

    One instance hears a whole job, in order, so it keeps what it learns in its own attributes. It should keep facts
    and `Place`s, not runs or tensors, which hold a whole step in memory. It never changes a value.
    If a method raises, the rule is switched off and the answer lists it as unseen.
    """

    name: ClassVar[str]
    manual: ClassVar[Manual]
    # The rules whose findings are symptoms of this one's. Such a finding is left out if it shares a line or a subject.
    explains: ClassVar[Sequence[str]] = ()

    def __init__(self) -> None:
        self.findings: list[AuditFinding] = []
        self.unseen: list[Unseen] = []
        self.cut_short = False  # set before `conclude`: the job had more runs than the rule has heard
        self._reported: set[object] = set()

    def run_starting(self, run: Run) -> None:
        """Called before the run's ops. Its kind and step are only expected here, and are certain at its end."""

    def node_finished(self, run: Run, execution: Execution) -> None:
        """Called for every op, so it must be quick. In eager code, values can be read during this call only.

        `tensor.value_or_none()` copies the value of an input or an output. It is None if the op overwrote that input,
        or if the runs are studied afterwards and the value was not kept.
        """

    def run_finished(self, run: Run) -> None:
        """Called with the whole run, while the program waits."""

    def needs_more_steps(self) -> bool:
        """Whether a suspicion needs a few more steps to settle. The script then runs on, up to a limit."""
        return False

    def conclude(self) -> None:
        """Called once, after the last run, to report what only the whole job shows."""

    def for_other_ranks(self) -> Any:
        """What `compare_ranks` needs from this rank: a little JSON data, or None. Called after `conclude`."""
        return None

    def compare_ranks(self, shared: Mapping[int, Any]) -> None:
        """Called on rank 0 of a job with many ranks, with what each rank gave. It adds no collective to the job."""

    def report(
        self, message: str, evidence: str, fix: str, places: Sequence[Place], subjects: Sequence[str] = ()
    ) -> None:
        """Report a proved mistake. Of the findings whose first place is the same line, only the first is shown."""
        self._add(AuditFinding(self.name, message, evidence, fix, tuple(places), False, tuple(subjects)))

    def note(
        self, message: str, evidence: str, fix: str, places: Sequence[Place], subjects: Sequence[str] = ()
    ) -> None:
        """Report what is only likely."""
        self._add(AuditFinding(self.name, message, evidence, fix, tuple(places), True, tuple(subjects)))

    def could_not_check(self, reason: str) -> None:
        """Say, in a whole sentence, why the rule applies to this job but could not judge it."""
        unseen = Unseen(self.name, reason)
        if unseen not in self.unseen:
            self.unseen.append(unseen)

    def _add(self, finding: AuditFinding) -> None:
        # A line that is reached by two routes is kept for each, since the user may ignore only one of them.
        key = finding.identity, finding.places[0].callers if finding.places else ()
        if key not in self._reported:
            self._reported.add(key)
            self.findings.append(finding)
