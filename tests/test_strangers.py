"""A real trainer refuses wrong keys, other versions and bad messages."""

import json
import socketserver
import stat
import threading
from contextlib import closing

import numpy as np
import psutil
import pytest
import zmq
from msgspec.structs import replace

from forking import fork_trainer
from helpers import ENDLESS, assert_earns_its_score
from mtsac import InputError
from mtsac.machine import package_version
from mtsac.records.experience import Gradients, StepCount, Trajectories, Trajectory, Transitions
from mtsac.records.scores import Outcome
from mtsac.wire import codec
from mtsac.wire.client import Client
from mtsac.wire.connection import new_secret, public_key
from mtsac.wire.messages import Act, Evaluate, Hello, Poll, Request, Score

GOOD = Trajectories.join([Trajectory(0, np.ones((3, 2), "f"), np.zeros((2, 1), "f"), np.ones(2, "f"), False, 1)])


def chunk(trajectories=GOOD, **changes):
    return Transitions(
        **{"version": 0, "ticket": 1, "step_counts": (StepCount(0, 2),), "trajectories": trajectories} | changes
    )


def with_connection(lab, **changes):
    path = lab.folder / "changed.json"
    path.write_text(json.dumps(json.loads((lab.run / "connection.json").read_text()) | changes))
    return path


@pytest.mark.libraries
def test_only_holders_of_the_keys_get_in_and_the_keys_stay_in_their_files(lab):
    trainer = fork_trainer(lab, ENDLESS)
    lab.wait_for_progress(trainer)
    connection = json.loads((lab.run / "connection.json").read_text())

    for changes, words in [
        ({"worker_secret": new_secret()}, "are not those of the run"),
        ({"trainer_key": public_key(new_secret())}, "are not those of the run"),
        ({"protocol": 5}, "speaks protocol 5"),
        ({"address": "nonsense"}, "not a connection file"),
    ]:
        assert words in lab.call("collectors.collect", "--connect", with_connection(lab, **changes)).finish(2).output
    assert "Start collectors.collect instead" in lab.call("collectors.gradients", "--connect", lab.run).finish(2).output
    with zmq.Context() as context, context.socket(zmq.DEALER) as plain:
        plain.linger = 0
        plain.connect(connection["address"])
        plain.send_multipart(codec.encode(Request("", "stranger", 1, None, Hello("collect"))))
        assert not plain.poll(500)

    listening = [socket for socket in psutil.Process(trainer.pid).net_connections() if socket.status == "LISTEN"]
    assert [socket.laddr.ip for socket in listening] == ["127.0.0.1"]
    commands = [" ".join(worker.cmdline()).encode() for worker in trainer.workers()]
    trainer.terminate()
    trainer.wait()
    key_files = [lab.run / "connection.json", lab.run / "resume" / "trainer.key"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in key_files} == {0o600}
    others = [*lab.folder.glob("process-*"), *(path for path in lab.run.rglob("*") if path not in key_files)]
    for text in commands + [path.read_bytes() for path in others if path.is_file()]:
        assert connection["worker_secret"].encode() not in text
        assert key_files[1].read_bytes() not in text


def test_a_worker_with_other_versions_code_or_protocol_is_told_so(lab, monkeypatch):
    settings = {"tasks": ["reach-v3"], "sac.objective": "own_parts:Cautious"}
    trainer = fork_trainer(lab, settings | {"workers.collectors": 0, "workers.evaluators": 0})

    def refusal(target, value):
        with monkeypatch.context() as patch, closing(Client(lab.run, "collect")) as client:
            patch.setattr(target, value)
            with pytest.raises(InputError) as caught:
                client.join()
        return str(caught.value)

    for package in ("mtsac", "metaworld", "mujoco"):
        other = lambda name, package=package: "0.0" if name == package else package_version(name)  # noqa: E731
        assert f"{package} is 0.0 on the worker" in refusal("mtsac.records.origin.package_version", other)
    assert "the code of 'own_parts' differs" in refusal("mtsac.records.origin.code_hash", lambda name: "edited")
    assert "speaks protocol 4" in refusal("mtsac.wire.codec.PROTOCOL", 5)
    trainer.wait_for("refused worker")
    with closing(Client(lab.run, "collect")) as client:
        assert client.join()


def test_a_port_forward_with_nothing_behind_it_is_waited_out_and_the_keys_are_not_blamed(lab):
    # It accepts and closes at once.
    with socketserver.TCPServer(("127.0.0.1", 0), socketserver.BaseRequestHandler) as forward:
        threading.Thread(target=forward.serve_forever, daemon=True).start()
        keys = {"trainer_key": public_key(new_secret()), "worker_secret": new_secret()}
        (lab.folder / "copy.json").write_text(
            json.dumps({"address": f"tcp://127.0.0.1:{forward.server_address[1]}"} | keys)
        )
        output = lab.call("collectors.collect", "--connect", "copy.json", "--patience", 1).finish(1).output
        forward.shutdown()
    assert "gave up after" in output


def test_bad_messages_are_dropped_and_counted_and_a_resent_chunk_counts_once(lab):
    trainer = fork_trainer(lab, ENDLESS | {"workers.collectors": 0})
    bad = [
        chunk(replace(GOOD, numbers=np.full((3, 2), np.nan, "f"))),
        chunk(replace(GOOD, rewards=np.full(2, np.inf, "f"))),
        chunk(replace(GOOD, actions=np.full((2, 1), 7, "f"))),
        chunk(replace(GOOD, numbers=np.ones((3, 5), "f"))),
        chunk(replace(GOOD, numbers=np.ones((3, 2), "d"))),
        chunk(replace(GOOD, tasks=(2,))),
        chunk(replace(GOOD, terminated=())),
        chunk(replace(GOOD, lengths=(1, 1))),
        chunk(step_counts=(StepCount(9, 2),)),
        chunk(step_counts=(StepCount(0, 10**7),)),  # more steps than its trajectories hold
        chunk(version=10**9),
        chunk(outcomes=(Outcome(0, 2, np.nan, None),)),
        Gradients(version=0, ticket=1, step_counts=(), gradient=np.zeros(3, "f")),
        Score(0, 0, "", ()),
    ]
    garbage = [[b""], [b"mtsac/3", b"\xc1"], [b"mtsac/3", b"\x80\x04N."]]
    with closing(Client(lab.run, "collect")) as client:
        assert client.join()
        for body in bad:
            assert isinstance(client.ask(body), Act)
        for frames in garbage:
            client._transmit(frames)
        client.ask(chunk())
        client._transmit(client._frames)
        client.ask(Poll())
    trainer.wait_until(lambda: lab.latest("bad_messages") == len(bad) + len(garbage) and lab.latest("env_steps"))
    assert (lab.latest("env_steps"), lab.latest("replay")) == (2, 2)

    lab.worker("collect")
    lab.wait_for_progress(trainer)
    assert_earns_its_score(lab.best)


def test_an_evaluator_that_scored_other_weights_is_refused(lab):
    trainer = fork_trainer(lab, {"workers.evaluators": 0})
    with closing(Client(lab.run, "evaluate")) as client:
        assert client.join()
        while not isinstance(job := client.ask(Poll()), Evaluate):
            pass
        outcomes = (Outcome(job.task, 10, 1e6, None),) * job.count
        with pytest.raises(InputError, match="it scored version"):
            client.ask(Score(job.job, client.snapshot.version, "0" * 64, outcomes))
    lab.call("collectors.evaluate", "--connect", lab.run).finish()
    trainer.finish()
    assert max(row["return"] for row in lab.evaluations()) <= 10
