"""Many requests at once, clients that leave, failures, and the end of the process."""

import json
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from types import SimpleNamespace
from urllib.parse import urlsplit

import openai
import pytest

from paddle_fusion import cli
from tests.server.conftest import command_running, in_this_process, noise, user
from tests.server.test_protocol import QUESTION, post, text_of
from tools import paddleocr_vl_folder as folders


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def held(server):
    return post(server, None, "/health", "GET")[1]["requests"]


def send(server, **fields):
    """-> the connection"""
    body = json.dumps({"messages": [QUESTION]} | fields).encode()
    connection = socket.create_connection(("127.0.0.1", server.port))
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


@pytest.fixture(scope="module")
def endless_folder(tmp_path_factory):
    return folders.write(tmp_path_factory.mktemp("endless"), folders.TINY | {"eos_token_id": 1024})


@pytest.fixture(scope="module")
def endless(endless_folder):
    with in_this_process(endless_folder) as running:
        yield running


def test_200_at_once_get_the_answers_that_they_get_alone_in_spite_of_bad_ones(server):
    def answer(index):
        if index % 10 == 9:
            return post(server, {"messages": [user(b"no image")]})[0]
        question = user(noise(seed=index % 10), "a" * (index % 10))
        return text_of(server.ask(question, temperature=index % 2, seed=index % 10))

    alone = [answer(index) for index in range(10)]
    with ThreadPoolExecutor(200) as pool:
        assert list(pool.map(answer, range(200))) == alone * 20
    assert len(set(alone)) > 5
    wait_until(lambda: held(server) == 0)


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_hang_up_free_their_places(endless, stream):
    connections = [send(endless, stream=stream) for _ in range(9)]  # four run, and five wait
    wait_until(lambda: held(endless) == 9 and len(endless.worker._running) == 4)
    generations = [generation for generation, _ in endless.worker._running.values()]
    for connection in connections:
        connection.close()
    assert endless.ask(QUESTION).usage.completion_tokens == 12
    wait_until(lambda: held(endless) == 0 and not endless.worker._running)
    assert {generation.finish for generation in generations} == {"cancelled"}


@pytest.mark.parametrize(("limit", "value"), [("MAX_REQUESTS", 1), ("MAX_HELD_BYTES", 15_000)])
def test_a_full_queue_is_a_503(endless, monkeypatch, limit, value):
    monkeypatch.setattr(f"paddle_fusion.server.admission.{limit}", value)
    wait_until(lambda: held(endless) == 0 and not endless.worker._running)
    with send(endless):
        wait_until(lambda: endless.worker._running)
        status, body = post(endless, {"messages": [QUESTION], "max_tokens": 1})
        assert (status, body["error"]["code"]) == (503, "queue_full")
    wait_until(lambda: held(endless) == 0)
    assert text_of(endless.ask(QUESTION))


def test_streams_and_health_go_on_during_a_vision_pass(endless, monkeypatch):
    has_begun, may_end, embed = threading.Event(), threading.Event(), endless.model.embed

    def long_pass(tile, pause):
        has_begun.set()
        while not may_end.wait(0.001):
            pause()
        return embed(tile, pause)

    monkeypatch.setattr("paddle_fusion.server.worker._SECONDS_TO_A_STEP", 0.01)
    monkeypatch.setattr(endless.model, "embed", long_pass)
    wait_until(lambda: not endless.worker._running)
    with endless.ask(user("a"), stream=True, max_tokens=30_000), ThreadPoolExecutor(1) as pool:
        ((generation, _),) = endless.worker._running.values()
        other = pool.submit(endless.ask, QUESTION)
        try:
            assert has_begun.wait(30)
            before = len(generation.tokens)
            wait_until(lambda: len(generation.tokens) > before + 5 and held(endless) == 2)
        finally:
            may_end.set()
        assert text_of(other.result())


def test_the_server_outlives_a_failure_of_the_model(server, monkeypatch):
    def fail(*_):
        raise MemoryError

    expected = text_of(server.ask(QUESTION))
    for owner, name in ((server.model, "embed"), (server.worker._engine, "step")):
        with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError, match="MemoryError"):
            patch.setattr(owner, name, fail)
            server.ask(QUESTION)
        assert text_of(server.ask(QUESTION)) == expected


@pytest.mark.slow
def test_sigterm_finishes_what_runs_and_fails_what_waits(endless_folder):
    with command_running("--model", endless_folder, "--batch-size", 1) as (process, url):
        create = openai.OpenAI(base_url=url, api_key="none", max_retries=0).chat.completions.create
        running = create(model="", messages=[user("a")], max_tokens=2000, temperature=1, stream=True)
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(create, model="", messages=[user("b")])
            wait_until(lambda: held(SimpleNamespace(port=urlsplit(url).port)) == 2)
            process.terminate()
            assert list(running)[-1].choices[0].finish_reason == "length"
            with pytest.raises(openai.InternalServerError, match="shutting down"):
                waiting.result()
        assert (process.wait(30), process.stderr.read()) == (0, "")


@pytest.mark.slow
def test_a_second_signal_fails_what_runs(endless_folder):
    with command_running("--model", endless_folder) as (process, url):
        client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
        running = client.chat.completions.create(model="", messages=[user("a")], stream=True)
        assert url.startswith("http://127.0.0.1:") and list(islice(running, 3))
        process.terminate()
        process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(running)
        assert (process.wait(30), process.stderr.read()) == (0, "")


def test_a_port_in_use_is_named(server, capsys):
    assert cli.main(["serve", "--model", "not read", "--port", str(server.port)]) == 1
    assert "already in use" in capsys.readouterr().err
