"""The names of a recording's files, and the envelope around its messages."""

import re
import zlib
from typing import NamedTuple, TypeVar

from google.protobuf.message import DecodeError, Message

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.core.protos import recording_pb2 as pb
from tfdbg_cli.recording.format.folder import Folder, reason

FORMAT_VERSION = 1
HEADER_FILE = "recording.pb"
ENDING_FILE = "ending.pb"
STATE_FILE = "state.pb"
LAUNCHER_FOLDER = "launcher"  # the runs of a process that started the ranks, and was not one of them
RANK_FOLDER = re.compile(r"rank-([0-9]{1,9})")
RESTART_FOLDER = re.compile(r"restart-[0-9]{1,9}(\.[0-9]{1,9})?")
# The only file names that a recording's messages may refer to. Any other could lead out of its folder.
DATA_FILE = re.compile(r"(values|weights|evidence)-[0-9]+\.npz|source-[0-9a-f]+\.txt")
_RUN_FILE = re.compile(r"run-([0-9]{1,18})(\.fault)?\.pb")
_HEALTH_FILE = re.compile(r"health-([0-9]{1,18})\.pb")
_EVIDENCE_FILE = re.compile(r"evidence-([0-9]{1,18})\.npz")

MessageType = TypeVar("MessageType", bound=Message)


class Damaged(BadInput):
    """A file of a recording is not as it was written."""

    def __init__(self, folder: Folder, name: str, problem: str) -> None:
        super().__init__(f"The recording {folder.location} is damaged: {name} {problem}. Copy or record it again.")
        self.brief = f"{name} {problem}"


class Gone(BadInput):
    """A file that was listed is no longer there, most likely because the job that still runs has dropped it."""


class RunFile(NamedTuple):
    number: int
    is_fault: bool
    name: str


def run_file(number: int, is_fault: bool) -> RunFile:
    return RunFile(number, is_fault, f"run-{number:08d}{'.fault' if is_fault else ''}.pb")


def run_files(names: list[str]) -> list[RunFile]:
    """The runs among a folder's files, oldest first."""
    matches = filter(None, map(_RUN_FILE.fullmatch, names))
    return sorted(RunFile(int(match[1]), bool(match[2]), match[0]) for match in matches)


def runs_with_evidence(names: list[str]) -> list[int]:
    return sorted(int(match[1]) for match in map(_EVIDENCE_FILE.fullmatch, names) if match)


def health_file(number: int) -> str:
    return f"health-{number:08d}.pb"


def health_files(names: list[str]) -> list[str]:
    """The batches of health figures among a folder's files, oldest first."""
    matches = filter(None, map(_HEALTH_FILE.fullmatch, names))
    return [match[0] for match in sorted(matches, key=lambda match: int(match[1]))]


def restart_folders(names: list[str]) -> list[str]:
    """The later attempts at a job, in the order in which they were made."""
    found = filter(RESTART_FOLDER.fullmatch, names)
    return sorted(found, key=lambda name: ("." in name, [int(count) for count in re.findall("[0-9]+", name)]))


def rank_folder(rank: int) -> str:
    return f"rank-{rank:05d}"


def seal(head: Message, body: Message | None = None) -> bytes:
    """The bytes of a .pb file: the messages in an Envelope, with the format version and a checksum."""
    first, second = head.SerializeToString(), body.SerializeToString() if body else b""
    crc32 = zlib.crc32(second, zlib.crc32(first))
    return pb.Envelope(format_version=FORMAT_VERSION, head=first, body=second, crc32=crc32).SerializeToString()


def unseal(folder: Folder, name: str) -> pb.Envelope:
    """Read a .pb file and check it. Raises BadInput if it is missing or too new, and Damaged if it is altered."""
    try:
        content = folder.read(name)
    except FileNotFoundError:
        raise Gone(f"{name} is gone from {folder.location}. If the job still runs, open it again.") from None
    except OSError as error:
        raise BadInput(f"Cannot read {name} in {folder.location}: {reason(error)}.") from None
    envelope = parse(pb.Envelope, content, folder, name)
    if envelope.format_version > FORMAT_VERSION:
        raise BadInput(
            f"The recording {folder.location} has format version {envelope.format_version}, and this tfdbg reads "
            f"up to {FORMAT_VERSION}. Upgrade it: pip install --upgrade tfdbg-cli"
        )
    whole = envelope.format_version and envelope.head
    if not whole or envelope.crc32 != zlib.crc32(envelope.body, zlib.crc32(envelope.head)):
        raise Damaged(folder, name, "is cut short or altered")
    return envelope


def parse(kind: type[MessageType], content: bytes, folder: Folder, name: str) -> MessageType:
    try:
        return kind.FromString(content)
    except DecodeError:
        raise Damaged(folder, name, "is cut short or altered") from None
