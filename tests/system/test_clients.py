"""Clients that others wrote, unchanged, against the real model."""

import asyncio
import json
import os
import subprocess
import sys
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.servers import Server

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city", "parameters": CITY}
QUESTION = {"role": "user", "content": "What is the weather in Boston?"}
RESULT = '{"temperature": 37, "sky": "sunny"}'
CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": MODEL, "temperature": 0}


class Capital(pydantic.BaseModel):
    city: str
    continent: Literal["Asia", "Europe", "Africa"]


@pytest.fixture(scope="module")
def granite():
    with Server(MODEL, key="sesame") as server:
        yield server.ready()


def test_openais_async_client_streams_what_the_sync_one_gets(granite):
    async def streamed():
        async with openai.AsyncOpenAI(base_url=f"{granite.url}/v1", api_key=granite.key) as client:
            stream = await client.chat.completions.create(
                messages=CAPITAL, max_tokens=12, stream=True, **GREEDY
            )
            return "".join([chunk.choices[0].delta.content async for chunk in stream])

    whole = granite.openai.chat.completions.create(messages=CAPITAL, max_tokens=12, **GREEDY)
    assert "Paris" in asyncio.run(streamed()) == whole.choices[0].message.content


def test_each_client_parses_a_pydantic_model(granite):
    chat = granite.openai.chat.completions.parse(messages=CAPITAL, response_format=Capital, **GREEDY)
    response = granite.openai.responses.parse(input=CAPITAL, text_format=Capital, **GREEDY)
    message = granite.anthropic.messages.parse(
        model=MODEL, messages=CAPITAL, max_tokens=99, output_format=Capital, extra_body={"temperature": 0}
    )
    parsed = [chat.choices[0].message.parsed, response.output_parsed, message.parsed_output]
    assert parsed == [Capital(city="Paris", continent="Europe")] * 3


def test_json_mode_gives_an_object(granite):
    messages = [{"role": "user", "content": "Give the capital of France as JSON."}]
    answer = granite.openai.chat.completions.create(
        messages=messages, response_format={"type": "json_object"}, max_tokens=99, **GREEDY
    )
    assert "Paris" in json.loads(answer.choices[0].message.content).values()


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_tool_round_trip_in_chat(granite, choice):
    options = GREEDY | {"tools": [{"type": "function", "function": WEATHER}], "max_tokens": 60}
    create = granite.openai.chat.completions.create
    message = create(messages=[QUESTION], tool_choice=choice, **options).choices[0].message
    (call,) = message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Boston"})
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    assert "37" in create(messages=[QUESTION, message, result], **options).choices[0].message.content


def test_a_tool_round_trip_in_responses(granite):
    options = GREEDY | {"tools": [{"type": "function", **WEATHER}], "max_output_tokens": 60}
    with granite.openai.responses.stream(input=[QUESTION], **options) as stream:
        (call,) = stream.get_final_response().output
    assert json.loads(call.arguments) == {"city": "Boston"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    assert "37" in granite.openai.responses.create(input=[QUESTION, call, result], **options).output_text


def test_a_tool_round_trip_in_messages(granite):
    tool = {"name": WEATHER["name"], "description": WEATHER["description"], "input_schema": CITY}
    options = {"model": MODEL, "tools": [tool], "max_tokens": 60, "extra_body": {"temperature": 0}}
    with granite.anthropic.messages.stream(messages=[QUESTION], **options) as stream:
        (use,) = stream.get_final_message().content
    assert use.input == {"city": "Boston"}
    result = {"type": "tool_result", "tool_use_id": use.id, "content": RESULT}
    messages = [QUESTION, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    assert "37" in granite.anthropic.messages.create(messages=messages, **options).content[0].text


def test_a_long_prefill_sends_keep_alives_and_other_streams_go_on(granite):
    with (
        granite.sdk.complete_stream("Once", ignore_eos=True) as other,
        granite.http.stream(
            "POST", "/v1/completions", json={"prompt": [*range(999, 20999)], "stream": True}
        ) as long,
    ):
        assert next(long.iter_lines()) == ": keep-alive"
        assert next(other).choices


def test_a_responses_keep_alives_are_events(granite):
    with granite.openai.responses.create(model=MODEL, input="a b c d " * 5000, stream=True) as stream:
        kinds = [next(stream).type for _ in range(3)]
    assert kinds == ["response.created", "response.in_progress", "response.in_progress"]


QUIZ = [
    ("The capital of Japan is", ["Tokyo", "Kyoto", "Seoul"]),
    ("Water is made of hydrogen and", ["oxygen", "carbon", "salt water"]),
    ("The opposite of hot is", ["cold", "warm", "red"]),
    ("Seventeen times twenty-three equals", ["391", "401", "381"]),
    ("The third largest city of Peru is", ["Trujillo", "Lima", "Cusco"]),
    ("A baby goat is called a", ["kid", "calf", "lamb"]),
    ("The smallest bone of the body is the", ["stapes", "femur", "toe"]),
    ("Spelled backwards, the word stop is", ["pots", "stop", "post"]),
]


def test_lm_eval_scores_as_with_transformers(granite, tmp_path):
    rows = [json.dumps({"question": question, "choices": choices}) for question, choices in QUIZ]
    (tmp_path / "quiz.jsonl").write_text("\n".join(rows))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "quiz.jsonl"}}}
    common |= {"test_split": "test", "doc_to_text": "{{question}}"}
    tasks = {
        "pick": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
        "say": {
            "output_type": "generate_until",
            "doc_to_target": " {{choices[0]}}",
            "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 3, "do_sample": False},
        },
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))

    def evaluate(backend, arguments):
        command = [sys.executable, "-m", "lm_eval", "--model", backend, "--model_args", arguments]
        command += ["--tasks", "pick,say", "--include_path", ".", "--device", "cpu", "-s", "-o", backend]
        environment = os.environ | {"OPENAI_API_KEY": granite.key, "HF_DATASETS_OFFLINE": "1"}
        environment["HF_DATASETS_CACHE"] = str(tmp_path / "cache")
        run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr[-3000:]
        (results,) = (tmp_path / backend).rglob("results_*.json")
        (samples,) = (tmp_path / backend).rglob("samples_pick_*.jsonl")
        responses = [json.loads(line)["filtered_resps"] for line in samples.read_text().splitlines()]
        scores = json.loads(results.read_text())["results"]
        return scores, [float(likelihood) for row in responses for likelihood, _ in row]

    ours = evaluate("local-completions", f"model={MODEL},base_url={granite.url}/v1/completions")
    theirs = evaluate("hf", f"pretrained={MODEL},dtype=float32")
    errors = [abs(a - b) for a, b in zip(ours[1], theirs[1], strict=True)]
    print(
        ours[0],
        f"log-likelihoods differ by {sum(errors) / len(errors):.4f} on average, {max(errors):.4f} at most",
    )
    assert ours[0] == theirs[0]
    assert sum(errors) / len(errors) <= 0.02
