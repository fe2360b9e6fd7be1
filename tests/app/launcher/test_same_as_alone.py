"""Seeded programs, with signals at random moments, give the same output and status in each mode as they do alone."""

import random

import pytest

from tests.app.scripts import training_script

MODES = {
    "check": ["check"],
    "record": ["record", "-o", "OUT"],
    "fault": ["--stop", "fault"],
    "detached": ["--json", "-x", "detach"],
    "light check": ["check", "--light"],
    "light record": ["record", "--light", "-o", "OUT"],
    "light fault": ["--light", "--stop", "fault"],
}
HEAD = """
    def say(*words):
        print("program:", *words, flush=True)
    class Preempted(Exception):
        pass
    say(sys.argv[1:], step())
"""
# What these print does not depend on when a signal comes. `{delay}` is a random time within a few steps.
PARTS = [
    "say([step() for _ in range({count})])",
    """
    with torch.no_grad():
        say(model.eval()(torch.ones(4)).item())
    """,
    """
    ticks = []
    signal.signal(signal.SIGALRM, lambda *_: ticks.append(1))
    signal.setitimer(signal.ITIMER_REAL, {delay}, 0.001)
    say([step() for _ in range({count})])
    while not ticks:
        time.sleep(0.001)
    signal.setitimer(signal.ITIMER_REAL, 0)
    """,
    """
    say([signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGINT)], signal.getsignal(signal.SIGTERM))
    say(signal.signal(signal.SIGUSR1, lambda *_: say("mine")))
    signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    """,
    """
    for batch in torch.utils.data.DataLoader(torch.arange(4.0), 2, num_workers=1):
        say(batch.tolist(), step())
    """,
    """
    thread = threading.Thread(target=lambda: say(model(torch.ones(4)).item()))
    thread.start()
    thread.join()
    """,
    """
    import atexit
    atexit.register(say, "at exit")
    """,
    """
    import warnings
    warnings.simplefilter("error", UserWarning)
    """,
]
# An exception at a random moment leaves the weights unknown, so one of these comes after all of PARTS.
INTERRUPTIONS = [
    """
    def preempt(*_):
        raise {error}
    signal.signal(signal.SIGALRM, preempt)
    for attempt in range(1, 13):
        try:
            signal.setitimer(signal.ITIMER_REAL, {delay} * attempt / 3)
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                step()
            step()
            say("lost")
        except {error}:
            torch.set_grad_enabled(True)  # torch's optimizers turn it off, and an exception can keep it so
            say("caught")
    """,
    """
    def preempt(*_):
        raise {error}
    signal.signal(signal.SIGTERM, preempt)
    try:
        threading.Timer({delay}, os.kill, [os.getpid(), signal.SIGTERM]).start()
        for _ in range(2000):
            step()
    except {error}:
        torch.set_grad_enabled(True)
        say("saved")
    """,
]
ENDINGS = [
    "",
    "sys.exit({count})",
    "sys.exit('a message')",
    "os._exit({count})",
    "raise Preempted",
    "sys.excepthook = lambda kind, error, traceback: say(kind.__name__, error)\nraise KeyError(3)",
    "sys.stdout.close()\nstep()",
    "sys.stderr.close()\nsys.stdin.close()\nstep()\nsay('done')",
    "sys.stdout = sys.stderr = None\nstep()",
    "threading.Thread(target=lambda: (threading.main_thread().join(), say('after main'))).start()",
]


def program_for(seed, folder):
    draw = random.Random(seed)
    parts = [*draw.sample(PARTS, 3), INTERRUPTIONS[seed % 3 == 2], ENDINGS[seed % len(ENDINGS)]]
    error = draw.choice(["Preempted", "TimeoutError", "ValueError"])
    filled = [part.format(count=draw.randint(2, 5), delay=draw.uniform(0.002, 0.01), error=error) for part in parts]
    return training_script(folder, HEAD, *filled), draw.sample(["--", "-o", "--json", "a b", "-h"], 3)


def said(outcome):
    return [line for line in (outcome.stdout + outcome.stderr).splitlines() if line.startswith("program:")]


@pytest.mark.parametrize("seed", range(len(ENDINGS)))
def test_a_program_prints_and_exits_as_it_does_alone(seed, forked, tmp_path):
    program, arguments = program_for(seed, tmp_path)
    alone = forked.python(program, *arguments)
    assert {"program: caught", "program: saved"} & set(said(alone)), alone.stderr
    for mode, flags in random.Random(seed).sample(sorted(MODES.items()), 2):
        flags = [tmp_path / mode if flag == "OUT" else flag for flag in flags]
        watched = forked.tfdbg(*flags, program, *arguments)
        assert (said(watched), watched.status) == (said(alone), alone.status), (mode, watched.stdout, watched.stderr)
