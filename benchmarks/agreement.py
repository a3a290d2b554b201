"""Scores llama-server's greedy answers with expertd, on the same GGUF file of Granite.

Both get token ids, so that only the arithmetic is compared. It also has expertd chat and call a tool.
"""

import argparse
import json
import statistics
import sys

import httpx
from load import REFERENCE
from servers import expertd, running

import expertd_client
from expertd.hardware.host import usable_cores

ANSWER_TOKENS, MAX_DIFFERENCE = 160, 0.08
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather in a city",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


def post(url: str, **body: object) -> dict:
    return httpx.post(url, json=body, timeout=900, trust_env=False).raise_for_status().json()


def compare(peer: str, own: str) -> float:
    differences, agreements = [], []
    with expertd_client.Client(own) as client:
        for prompt in (case["prompt_ids"] for case in REFERENCE["cases"]):
            settings = {"n_predict": ANSWER_TOKENS, "temperature": 0, "n_probs": 1, "return_tokens": True}
            answer = post(f"{peer}/completion", prompt=prompt, **settings)
            scored = client.complete(prompt + answer["tokens"], echo=True, logprobs=1, max_tokens=0)
            scores = zip(answer["tokens"], scored.choices[0].logprobs[len(prompt) :], strict=True)
            # llama-server gives no probability for a token that ends inside a character.
            for one in answer["completion_probabilities"]:
                score = next(score for token, score in scores if token == one["id"])
                differences.append(abs(score.logprob - one["logprob"]))
                agreements.append(score.logprob == max(score.top.values()))
    difference, agreement = statistics.mean(differences), statistics.mean(agreements)
    print(f"mean difference {difference:.4f}, same best token {agreement:.1%}, {len(differences)} tokens")
    return difference


def ask(url: str, question: str, **more: object) -> dict:
    messages = [{"role": "user", "content": question}]
    answer = post(f"{url}/v1/chat/completions", messages=messages, temperature=0, max_tokens=60, **more)
    print(f"{question} {json.dumps(answer['choices'][0]['message'])}")
    return answer["choices"][0]["message"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf")
    parser.add_argument("--llama-server", required=True)
    options = parser.parse_args()
    with (
        running([options.llama_server, "-m", options.gguf, "-t", str(usable_cores()), "-c", "4096"]) as peer,
        running(expertd(options.gguf, "--workers", "2")) as own,
    ):
        difference = compare(peer.url, own.url)
        chat = ask(own.url, "What is the capital of France?")
        weather = "What is the weather in Paris right now?"
        calls = [
            ask(own.url, weather, tools=[WEATHER], tool_choice=choice) for choice in ("auto", "required")
        ]
    if difference > MAX_DIFFERENCE:
        sys.exit(f"the mean difference is over {MAX_DIFFERENCE}")
    if "Paris" not in chat["content"] or not all(call.get("tool_calls") for call in calls):
        sys.exit("an answer above is wrong, or has no tool call")


if __name__ == "__main__":
    main()
