"""The outcome of an audit: what was found, how much of the job was seen, and the JSON that says so."""

from dataclasses import asdict, dataclass, field
from pathlib import PurePath
from typing import Any, Literal, TypedDict

from tfdbg_cli.analysis.audit.findings import AuditFinding
from tfdbg_cli.analysis.findings import PlaceJson
from tfdbg_cli.core.names import counted
from tfdbg_cli.core.unseen import Unseen

AuditVerdict = Literal["healthy", "faulty", "unchecked"]
EXIT_STATUS: dict[AuditVerdict, int] = {"healthy": 0, "faulty": 1, "unchecked": 2}


class LabelledPlaceJson(PlaceJson):
    label: str


class AuditFindingJson(TypedDict):
    rule: str
    message: str  # the fault and then the evidence
    evidence: str
    fix: str
    places: list[LabelledPlaceJson]


class AuditJson(TypedDict):
    verdict: AuditVerdict
    findings: list[AuditFindingJson]
    notes: list[str]
    unseen: list[str]
    ignored: list[AuditFindingJson]
    seen: dict[str, int]


@dataclass
class Seen:
    """How much of a job the rules heard, on one rank."""

    runs: int = 0
    steps: int = 0
    evaluations: int = 0  # the runs that applied a model without training it, in a program that trains
    ranks: int = 1
    stopped_early: bool = False  # the program had more to do

    def sentence(self) -> str:
        ranks = f", on {self.ranks} ranks" if self.ranks > 1 else ""
        if not self.steps:
            return f"Saw {counted(self.runs, 'run')} and no training{ranks}, so the rules for training did not apply."
        evaluation = counted(self.evaluations, "evaluation run") if self.evaluations else "no evaluation"
        return f"Saw {counted(self.steps, 'training step')} and {evaluation}{ranks}."


@dataclass
class RankReport:
    """All that one rank has to say, before anything is ignored or merged."""

    findings: list[AuditFinding]
    unseen: list[Unseen]
    remarks: list[str]
    shared: dict[str, Any]  # by rule; see `Rule.for_other_ranks`

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "RankReport":
        """The reverse of `dataclasses.asdict`, after a trip through JSON."""
        findings = list(map(AuditFinding.from_fields, fields["findings"]))
        return cls(findings, [Unseen(**unseen) for unseen in fields["unseen"]], fields["remarks"], fields["shared"])


@dataclass
class Result:
    seen: Seen
    findings: list[AuditFinding] = field(default_factory=list)
    notes: list[AuditFinding] = field(default_factory=list)
    ignored: list[AuditFinding] = field(default_factory=list)
    unseen: list[Unseen] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # sentences about the audit itself

    @property
    def verdict(self) -> AuditVerdict:
        if self.findings:
            return "faulty"
        return "unchecked" if not self.seen.runs or any(part.cut_short for part in self.unseen) else "healthy"

    def to_json(self) -> AuditJson:
        seen = [self.seen.sentence()] if self.seen.runs else []
        notes = [*seen, *self.remarks, *(part.reason for part in self.unseen), *map(_note_text, self.notes)]
        return {
            "verdict": self.verdict,
            "findings": list(map(_finding_json, self.findings)),
            "notes": list(dict.fromkeys(notes)),
            "unseen": list(dict.fromkeys(part.part for part in self.unseen)),
            "ignored": list(map(_finding_json, self.ignored)),
            "seen": asdict(self.seen),
        }


def _finding_json(finding: AuditFinding) -> AuditFindingJson:
    return {
        "rule": finding.rule,
        "message": f"{finding.message} {finding.evidence}".strip(),
        "evidence": finding.evidence,
        "fix": finding.fix,
        "places": [{**place.where, "label": place.label} for place in finding.places],
    }


def _note_text(note: AuditFinding) -> str:
    file, line = note.places[0].line if note.places else (None, None)
    where = f" at {PurePath(file).name}:{line}" if file else ""
    return " ".join(filter(None, [f"Possibly {note.rule}{where}:", note.message, note.evidence, note.fix]))
