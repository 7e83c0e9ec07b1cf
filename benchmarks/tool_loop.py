"""A long tool loop by the `openai` package: whether a step's time, its reading and the server's memory stay level.

python benchmarks/tool_loop.py http://127.0.0.1:8000
"""

import argparse
import json
import re
import statistics
import time

import httpx
import openai

STEPS, PART = 500, 100
ROOM = {
    "type": "object",
    "properties": {"room": {"type": "integer", "minimum": 1, "maximum": 999}},
    "required": ["room"],
}
TOOL = {"type": "function", "function": {"name": "visit", "description": "Look into a room.", "parameters": ROOM}}


def resident_mib(url: str) -> float:
    return float(re.findall(r"^process_resident_memory_bytes (.+)", httpx.get(f"{url}/metrics").text, re.M)[0]) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--policy", default="fade:budget=512")
    flags = parser.parse_args()
    client, rows = openai.OpenAI(base_url=f"{flags.url}/v1", api_key="unused"), []
    history = [{"role": "user", "content": "Visit rooms until you find the key."}]
    print("steps | median ms a step | most tokens read | most entries | MiB resident")
    for step in range(1, STEPS + 1):
        # The package would check the whole history again in each step, which takes longer than the step itself.
        body = {"model": f"any@{flags.policy}", "messages": history, "tools": [TOOL], "tool_choice": "required"}
        began = time.perf_counter()
        reply = client.post(
            "/chat/completions", cast_to=object, body=body | {"parallel_tool_calls": False, "seed": step}
        )
        seconds, usage, message = time.perf_counter() - began, reply["usage"], reply["choices"][0]["message"]
        read = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
        rows.append((seconds, read if step > 1 else 0, reply["cache"]["entries"]))
        (call,) = message["tool_calls"]
        call["function"]["arguments"] = json.dumps(json.loads(call["function"]["arguments"]), indent=1)
        history += [message, {"role": "tool", "tool_call_id": call["id"], "content": f"No key. Try room {step + 100}."}]
        if step % PART == 0:
            times, reads, entries = zip(*rows[-PART:], strict=True)
            figures = (
                f"{1e3 * statistics.median(times):.0f} | {max(reads)} | {max(entries)} | {resident_mib(flags.url):.0f}"
            )
            print(f"{step - PART + 1} to {step} | {figures}")
    print(f"the history has {usage['total_tokens']} tokens")


if __name__ == "__main__":
    main()
