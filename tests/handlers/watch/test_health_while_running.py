"""`health` and `history` answer a second client while a light job runs."""

import io
import json
import threading

from tests.recording.light_job import light_steps
from tfdbg_cli.app.session import Options, Session
from tfdbg_cli.service.protocol import Screen


def test_figures_are_read_while_the_program_adds_and_thins_them():
    session = Session(Options(stop="fault", light=True, json=True, stream=io.StringIO()))
    observer, client = session.attach().observer, session.service.connect()

    def ask(line):
        client.execute(line, Screen(80, 24, color=False))
        return json.loads(client.as_json(line))

    assert "no training step has been seen" in ask("health")["text"]
    light_steps(observer, [1])
    program = threading.Thread(target=light_steps, args=(observer, range(2, 3001)))
    program.start()
    is_running = True
    while is_running:
        is_running = program.is_alive()
        data = ask("health")["data"]
        assert [entry["step"] for entry in data["steps"]] == list(range(1, data["step"] + 1))
        assert data["weights"][0]["grad_norm"] == data["step"] / 1000
    assert data["step"] == len(ask("history loss")["data"]["points"]) == 3000
    session.close()
