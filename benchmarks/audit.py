"""What `tfdbg audit` finds of the planted mistakes, its false alarms, and its cost on distilgpt2."""

import contextlib
import io
import resource
import subprocess
import sys
import time
from collections.abc import Iterator

from benchmarks.harness import Figure
from tfdbg_cli.app.audit.limit import FEWEST_STEPS

SEED = 1  # the tests use 0


def measure() -> Iterator[Figure]:
    yield from distilgpt2()
    yield from planted_mistakes()


def planted_mistakes() -> Iterator[Figure]:
    from tests.analysis.audit import stock_models
    from tests.analysis.audit.auditing import audit_json
    from tests.analysis.audit.mutations.planting import all_programs, complaint

    def audited(source: str, ranks: int) -> dict:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return audit_json(source, ranks)

    programs = [*all_programs(), *stock_models.PROGRAMS]
    planted = found = false_alarms = 0
    for program in programs:
        for finding in audited(program.source(SEED), program.ranks)["findings"]:
            false_alarms += 1
            print(f"{program.name}: a false {finding['rule']}: {finding['message']}", file=sys.stderr)
        for mutation in program.mutations:
            source = program.source(SEED, mutation)
            wrong = complaint(audited(source, program.ranks), source, mutation)
            planted, found = planted + 1, found + (wrong is None)
            if wrong:
                print(f"{program.name}: {wrong}", file=sys.stderr)
    yield Figure(f"of {planted} planted mistakes, found alone and at a fair line", 100 * found / planted, "%", None, 95)
    yield Figure(f"false alarms on {len(programs)} correct programs", false_alarms, "findings", at_most=0)


def distilgpt2() -> Iterator[Figure]:
    """The shortest audit is the worst case, since the probes are paid for once. Each side has its own process."""
    costs = []
    for is_audited in (False, True):
        code = f"from benchmarks.audit import _print_cost; _print_cost({is_audited})"
        printed = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, check=True).stdout
        costs.append([float(word) for word in printed.split()[-2:]])
    (plain_seconds, plain_memory), (seconds, memory) = costs
    yield Figure(f"{FEWEST_STEPS} steps of distilgpt2 under audit", seconds / plain_seconds, "x plain", at_most=3)
    yield Figure("their peak memory", memory / plain_memory, "x plain", at_most=1.5)


def _print_cost(is_audited: bool) -> None:
    """Prints the CPU seconds of the steps and the answer, and the process's peak memory."""
    import torch
    from transformers import AutoModelForCausalLM

    from tfdbg_cli.analysis.audit.audit import Audit
    from tfdbg_cli.analysis.audit.rules import built_in_rules
    from tfdbg_cli.app.audit.auditor import Auditor
    from tfdbg_cli.app.launcher.hooks import watching_all_runtimes

    audit = Audit(built_in_rules())
    with watching_all_runtimes(Auditor(audit).attachment()) if is_audited else contextlib.nullcontext():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
        start = time.process_time()
        for _ in range(FEWEST_STEPS):
            tokens = torch.randint(50257, (2, 128))
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
    if is_audited:
        result = audit.conclude()
        assert (result.verdict, result.seen.steps, audit.crashes) == ("healthy", FEWEST_STEPS, {}), result
    print(time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
