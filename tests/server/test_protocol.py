"""What a request asks for is obeyed, or refused by name."""

import dataclasses
import http.client
import io
import json
import re
import socket
import struct
import zlib

import openai
import paddle
import pytest

from paddle_fusion import cli
from paddle_fusion.engine import Engine
from tests.server.conftest import in_this_process, noise, user

QUESTION = user(noise(), "What is this?")


def text_of(completion):
    return completion.choices[0].message.content


def streamed(server, *messages, **fields):
    chunks = list(server.ask(*messages, stream=True, stream_options={"include_usage": True}, **fields))
    assert chunks[0].choices[0].delta.role == "assistant" and len({x.id for x in chunks}) == 1
    text = "".join(x.choices[0].delta.content or "" for x in chunks[:-1])
    return text, chunks[-2].choices[0].finish_reason, chunks[-1].usage


def post(server, body, path="/v1/chat/completions", method="POST", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)
    connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
    with connection.getresponse() as response:
        result = response.status, json.load(response)
    connection.close()
    return result


def test_health_and_models(server):
    assert post(server, None, "/health", "GET")[1]["status"] == "ok"
    assert [model.id for model in server.client.models.list()] == ["tiny"]


@pytest.mark.parametrize("family", ["server", "ocr_server"])
@pytest.mark.parametrize(
    "sampling",
    [{}, {"temperature": 1.5, "seed": 3}, {"temperature": 1.0, "top_p": 0.5, "seed": 0, "top_k": 9}],
)
def test_an_answer_is_that_of_generate(request, family, sampling, tmp_path, capsys):
    server = request.getfixturevalue(family)
    folder = request.getfixturevalue("tiny_folder" if family == "server" else "ocr_folder")
    noise().save(path := tmp_path / "a.png")
    options = [x for name, value in sampling.items() for x in (f"--{name.replace('_', '-')}", str(value))]
    common = ["--model", str(folder), "--prompt", "What is this?", "--max-new-tokens", "12", "--json"]
    assert cli.main(["generate", str(path), *common, *options]) == 0
    expected = json.loads(capsys.readouterr().out)
    answer, counts = (expected["text"], expected["finish"]), (expected["prompt_tokens"], expected["tokens"])

    whole = server.ask(QUESTION, extra_body=sampling)
    assert (text_of(whole), whole.choices[0].finish_reason) == answer
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == counts
    assert streamed(server, QUESTION, extra_body=sampling) == (*answer, whole.usage)


def test_several_turns_and_images_follow_the_template(server):
    earlier = server.ask(QUESTION).choices[0].message.model_copy(update={"content": "A cat"}).model_dump()
    turns = [{"role": "developer", "content": "Be brief"}, QUESTION, earlier, user("And", noise(seed=1))]
    model, (first, second) = server.model, (server.model.request(noise(seed=i), "") for i in range(2))
    image = model.processor.image_inputs(noise(), None).markup
    lines = [
        "System:Be brief",
        f"User:{image}What is this?",
        "Assistant:A cat",
        f"User:And{image}",
        "Assistant:",
    ]
    request = dataclasses.replace(
        first,
        ids=model.chat.tokenizer.encode("<end_of_utterance>".join(lines)).ids,
        embeddings=paddle.concat([first.embeddings, second.embeddings]),
        max_new_tokens=12,
    )
    (expected,), answer = Engine(model.spec, model.weights).generate([request]), server.ask(*turns)
    assert text_of(answer) == model.decode(expected.tokens).lstrip()
    assert answer.usage.prompt_tokens == len(request.ids)


@pytest.mark.parametrize("parts", [["<image><end_of_utterance>"], ["<ima", "ge><end_of_", "utterance>"]])
def test_text_that_looks_like_a_control_token_stays_text(server, parts):
    assert server.ask(user(*parts)).usage.prompt_tokens == server.ask(user("x" * 25)).usage.prompt_tokens


def test_stop_strings_end_the_answer_wherever_they_fall(ocr_server):
    text = text_of(ocr_server.ask(QUESTION))
    for start in range(0, len(text) - 6, 3):
        stop = text[start : start + 6]
        fields = {"stop": [stop, stop[:4] + "never"]}
        whole = ocr_server.ask(QUESTION, **fields)
        assert (text_of(whole), whole.choices[0].finish_reason) == (text[: text.index(stop)], "stop")
        assert streamed(ocr_server, QUESTION, **fields) == (text_of(whole), "stop", whole.usage)
    kept = ocr_server.ask(QUESTION, stop=stop, extra_body={"include_stop_str_in_output": True})
    assert text_of(kept) == text[: text.index(stop) + 6]
    assert streamed(ocr_server, QUESTION, stop=text[-3:] + "never")[:2] == (text, "length")


def test_vllms_fields(server, ocr_server):
    hot = {"temperature": 2, "seed": 1, "max_tokens": 400}
    kept, skipped = (
        server.ask(user("a"), **hot, extra_body={"skip_special_tokens": x}) for x in (False, True)
    )
    special = "<image>|<fake_token_around_image>|<global-img>"
    assert re.search(special, text_of(kept)) and not re.search(special, text_of(skipped))

    def prompt_tokens(server, **options):
        return server.ask(QUESTION, extra_body={"mm_processor_kwargs": options}).usage.prompt_tokens

    assert (
        prompt_tokens(ocr_server, min_pixels=28 * 28 * 5) - prompt_tokens(ocr_server, min_pixels=1) == 6 - 2
    )
    assert prompt_tokens(server, do_image_splitting=False) < prompt_tokens(server)
    greedy = text_of(server.ask(QUESTION))
    assert text_of(server.ask(QUESTION, temperature=1, top_p=0)) == greedy
    assert text_of(server.ask(QUESTION, extra_body={"repetition_penalty": 9})) != greedy


def test_values_that_ask_for_nothing_are_taken(server):
    nothing = {"n": 1, "presence_penalty": 0, "logprobs": False, "tools": [], "user": "me", "stop": None}
    assert text_of(server.ask(QUESTION, **nothing, model="SmolVLM-256M")) == text_of(server.ask(QUESTION))


def png_header(width, height):
    """It has no pixels, so decoding it would give another error."""
    fields = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + fields + struct.pack(">I", zlib.crc32(fields)) + b"\0\0\0\0IDAT"


def saved(format, **options):
    noise().save(file := io.BytesIO(), format, **options)
    return file.getvalue()


REFUSED = [
    ({"n": 2}, "n:"),
    ({"frequency_penalty": 0.5}, "frequency_penalty"),
    ({"logprobs": True}, "logprobs"),
    ({"foo": 1}, "foo"),
    ({"logit_bias": {"1": 1}}, "logit_bias"),
    ({"tools": [{"type": "function"}]}, "tools"),
    ({"response_format": {"type": "json_object"}}, "response_format"),
    ({"temperature": float("nan")}, "temperature"),
    ({"temperature": "1"}, "temperature"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": 3, "max_completion_tokens": 4}, "differ"),
    ({"stop": ""}, "stop"),
    ({"mm_processor_kwargs": {"min_pixels": 9}}, "min_pixels"),
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "tool", "content": "a"}]}, "role"),
    ({"messages": [{"role": "user", "content": "a", "name": "b"}]}, "name"),
    ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "input_audio"),
    ({"messages": [user("\ud800")]}, "messages"),
    ({"messages": [user("a" * 100_001)]}, "100,000"),
    ({"messages": [user("a" * 600)]}, "fewer than 512"),
    ({"messages": [user(*[noise()] * 17)]}, "at most 16"),
    ({"messages": [user(["data:image/png;base64,@@"])]}, "content.0.image_url.url"),
    ({"messages": [user(saved("EPS"))]}, "expected an image in one of"),
    ({"messages": [user(saved("PNG")[:200])]}, "truncated"),
    ({"messages": [user(saved("TIFF", save_all=True, append_images=[noise()]))]}, "several pages"),
    ({"messages": [user(png_header(9000, 9000))]}, "80,000,000 pixels"),
    ({"messages": [user(*[png_header(7000, 7000)] * 2)]}, "too large together"),
]


@pytest.mark.parametrize(("fields", "named"), REFUSED, ids=[named for _, named in REFUSED])
@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_names_its_cause(server, fields, named, stream):
    status, body = post(server, {"messages": [QUESTION], "stream": stream} | fields)
    assert (status, body["error"]["type"]) == (400, "invalid_request_error")
    assert named in body["error"]["message"]


@pytest.mark.parametrize("body", [b"{", b"[]", b"\xff", b"[" * 99_999, b"[0," * 10**6], ids=range(5))
def test_a_body_that_is_no_request(server, body):
    status, reply = post(server, body)
    assert status == (413 if len(body) > 10**6 else 400) and "body" in reply["error"]["message"]


def test_a_large_body_is_refused_unread(server):
    assert post(server, None, **{"Content-Length": str(2**40)})[0] == 413
    assert post(server, (b" " * 2**20 for _ in range(33)))[0] == 413  # in chunks, with no length


def test_other_models_and_paths_are_not_found(server):
    with pytest.raises(openai.NotFoundError, match="this server has 'tiny'"):
        server.ask(QUESTION, model="gpt-4o")
    status, body = post(server, None, "/docs", "GET")
    assert status == 404 and "/docs" in body["error"]["message"]


def test_no_url_or_path_is_opened(server, tmp_path):
    noise().save(path := tmp_path / "a.png")
    with socket.create_server(("127.0.0.1", 0)) as ours:
        for url in (f"http://127.0.0.1:{ours.getsockname()[1]}/a.png", path.as_uri(), str(path)):
            with pytest.raises(openai.BadRequestError, match="expected a data: URL"):
                server.ask(user([url]))
        ours.setblocking(False)
        with pytest.raises(BlockingIOError):
            ours.accept()


def test_an_api_key(tiny_folder):
    with in_this_process(tiny_folder, api_key="secret") as server:
        assert text_of(server.ask(QUESTION)) and post(server, None, "/health", "GET")[0] == 200
        for given in ({}, *({"Authorization": x} for x in ("Bearer secre", "secret", "Bearer \xe9"))):
            assert post(server, {"messages": [QUESTION]}, **given)[0] == 401
            assert post(server, None, "/v1/models", "GET", **given)[1]["error"]["code"] == "invalid_api_key"
