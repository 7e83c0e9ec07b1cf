"""A 60-turn chat by the `openai` package, which sends the whole history and no session id.

python benchmarks/long_chat.py http://127.0.0.1:8000/v1 --policy sink:window=256
python benchmarks/long_chat.py http://127.0.0.1:8080/v1 --trim 256    # for a server that cannot evict
"""

import argparse
import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import openai
from tokenizers import Tokenizer

from kvkeep.defaults import DEFAULT_MODEL

SYSTEM = "You are a helpful assistant. Answer in one or two sentences."
TOPICS = """volcano,violin,glacier,telescope,honeybee,bicycle,desert,lighthouse,penguin,compass,rainbow,bridge,cactus,
piano,comet,submarine,library,tornado,magnet,windmill,dolphin,camera,pyramid,battery,forest,helicopter,diamond,river,
castle,microscope,elephant,guitar,island,rocket,mushroom,clock,tiger,canal,satellite,bakery,whale,thermometer,cave,
tractor,spider,museum,hurricane,parachute,camel,dictionary,waterfall,robot,butterfly,harbor,planet,trumpet,kangaroo,
vaccine,tunnel,candle"""
FORMS = ["What is a {}?", "Tell me one fact about a {}.", "Describe a {} briefly."]


def converse(client: openai.OpenAI, tokenizer: Tokenizer, policy: str | None, trim: int | None) -> Iterator[dict]:
    def size(messages: list[dict]) -> int:
        # The default model's template adds 5 tokens to a user's message and 6 to a reply.
        return sum(len(tokenizer.encode(each["content"])) + 5 + (each["role"] == "assistant") for each in messages)

    history = []
    for number, topic in enumerate(TOPICS.replace("\n", "").split(",")):
        history.append({"role": "user", "content": FORMS[number % len(FORMS)].format(topic)})
        while trim and len(history) > 1 and size(history) > trim:
            del history[:2]
        began, first, text = time.perf_counter(), None, ""
        for chunk in client.chat.completions.create(
            model=DEFAULT_MODEL,
            messages=[{"role": "system", "content": SYSTEM}, *history],
            max_tokens=512,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"policy": policy} if policy else {},
        ):
            for choice in chunk.choices:
                if choice.delta.content:
                    first, text = first or time.perf_counter() - began, text + choice.delta.content
                finish = choice.finish_reason
        read = chunk.usage.prompt_tokens - chunk.usage.prompt_tokens_details.cached_tokens
        read -= getattr(chunk, "cache", {}).get("skimmed", 0)
        new = size(history[-1:]) + 4  # with the generation prompt
        yield {"topic": topic, "reply": text, "finish": finish, "first": first, "read": read, "new": new}
        history.append({"role": "assistant", "content": text})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--policy")
    parser.add_argument("--trim", type=int, help="drop the oldest turns, down to this many tokens")
    parser.add_argument("--out", type=Path, help="for every turn's reply and figures, as JSON")
    flags = parser.parse_args()
    client = openai.OpenAI(base_url=flags.url, api_key="unused", max_retries=0)
    turns: list[dict] = []
    try:
        turns.extend(converse(client, Tokenizer.from_pretrained(DEFAULT_MODEL), flags.policy, flags.trim))
    except openai.BadRequestError as error:
        print(f"turn {len(turns) + 1} was refused: {error.message}")
    early, late = (statistics.median(turn["first"] for turn in part) for part in (turns[9:20], turns[-10:]))
    beyond = [turn["read"] - turn["new"] for turn in turns[1:]]
    print(f"tokens read beyond the new ones: median {statistics.median(beyond)}, most {max(beyond)}")
    print(f"median first token: turns 10-20 {early * 1e3:.0f} ms, last 10 {late * 1e3:.0f} ms, {late / early:.2f}x")
    for name, part in ((f"all {len(turns)}", turns), ("the last 30", turns[-30:])):
        ended = sum(turn["finish"] == "stop" for turn in part)
        named = sum(turn["topic"] in turn["reply"].lower() for turn in part)
        print(f"of {name}: {ended} end by themselves, {named} name their topic")
    if flags.out:
        flags.out.write_text(json.dumps(turns, indent=1))


if __name__ == "__main__":
    main()
