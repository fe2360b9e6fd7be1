"""Regenerates the modules beside each .proto file: `python -m tfdbg_cli.core.protos.generate`."""

import re
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parent
ROOT = FOLDER.parents[2]

# protoc adds a check that refuses any older protobuf, though the generated code needs only 4.25. The check is removed,
# so that installing the debugger does not force an upgrade on the program being debugged.
_VERSION_GATE = re.compile(
    r"^from google\.protobuf import runtime_version.*\n|^_runtime_version\.Validate\w+\([^)]*\)\n", re.MULTILINE
)


def protoc(*options: str) -> None:
    sources = sorted(str(path.relative_to(ROOT)) for path in FOLDER.glob("*.proto"))
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", "-I.", *options, *sources], cwd=ROOT, check=True)


def main() -> None:
    protoc("--python_out=.", "--pyi_out=.")
    for module in FOLDER.glob("*_pb2.py"):
        module.write_text(_VERSION_GATE.sub("", module.read_text()))


if __name__ == "__main__":
    main()
