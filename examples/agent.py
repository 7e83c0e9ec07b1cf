"""An agent with three tools, in a cache that never grows.

kvkeep serve --model HuggingFaceTB/SmolLM3-3B --weights int8
python examples/agent.py "What is 1234 times 5678?" "How are you today?"
"""

import argparse
import json
from datetime import datetime
from typing import Any

from openai import OpenAI

MOST_STEPS = 8
INSTRUCTIONS = (
    "You are a friendly assistant. Answer greetings and small talk in plain words, without tools. "
    "For arithmetic, the date or time, and notes, always call the matching tool."
)
notes: list[str] = []


def multiply(a: float, b: float) -> float:
    """Multiply two numbers."""
    return a * b


def get_time() -> str:
    """Get the current date and time."""
    return datetime.now().strftime("%A, %d %B %Y, %H:%M")


def save_note(text: str) -> str:
    """Save a note for the user."""
    notes.append(text)
    return f"Saved as note {len(notes)}."


PARAMETERS = {multiply: {"a": "number", "b": "number"}, get_time: {}, save_note: {"text": "string"}}
FUNCTIONS = {function.__name__: function for function in PARAMETERS}


def describe(name: str) -> dict[str, Any]:
    types = PARAMETERS[FUNCTIONS[name]]
    schema = {"type": "object", "properties": {key: {"type": types[key]} for key in types}, "required": list(types)}
    return {
        "type": "function",
        "function": {"name": name, "description": FUNCTIONS[name].__doc__, "parameters": schema},
    }


def answer(client: OpenAI, history: list[Any]) -> str:
    for _ in range(MOST_STEPS):
        choice = client.chat.completions.create(
            model="any@sink:window=512,recall=128",
            messages=history,
            tools=list(map(describe, FUNCTIONS)),
            reasoning_effort="none",
            temperature=0,
            max_tokens=200,
        ).choices[0]
        history.append(choice.message)
        if choice.finish_reason != "tool_calls":
            return choice.message.content or ""
        for call in choice.message.tool_calls:
            result = FUNCTIONS[call.function.name](**json.loads(call.function.arguments))
            print(f"  {call.function.name}({call.function.arguments}) = {result}")
            history.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
    return f"No answer after {MOST_STEPS} steps."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", nargs="+")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    flags = parser.parse_args()
    client, history = OpenAI(base_url=flags.url, api_key="unused"), [{"role": "system", "content": INSTRUCTIONS}]
    for question in flags.questions:
        print(f"> {question}")
        history.append({"role": "user", "content": question})
        print(answer(client, history))


if __name__ == "__main__":
    main()
