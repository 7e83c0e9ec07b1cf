"""Whether sampled replies fit their schemas, and what a constraint costs in speed.

python benchmarks/structured_output.py http://127.0.0.1:8000

Serve with --speculate off, to time the constraint alone.
"""

import argparse
import json
import statistics
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
from jsonschema import Draft202012Validator

SAMPLES, TIMED_TOKENS = 10, 100
TEXT, WHOLE, NUMBER, FLAG = ({"type": name} for name in ("string", "integer", "number", "boolean"))


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def some(item: Any, fewest: int, most: int) -> dict[str, Any]:
    return {"type": "array", "items": item, "minItems": fewest, "maxItems": most}


SCHEMAS = {
    "a person": record(name=TEXT, age=WHOLE),
    "a film review's sentiment": record(
        sentiment={"enum": ["good", "bad", "mixed"]}, score=NUMBER | {"minimum": 0, "maximum": 1}
    ),
    "three colours": some(TEXT, 3, 3),
    "an address": record(street=TEXT, city=TEXT, code=TEXT | {"pattern": "^[0-9]{5}$"}),
    "a meeting": record(title=TEXT, day=TEXT | {"format": "date"}, starts=TEXT | {"format": "time"}),
    "a contact": record(email=TEXT | {"format": "email"}, id=TEXT | {"format": "uuid"}),
    "a recipe": record(dish=TEXT, ingredients=some(record(name=TEXT, grams=WHOLE), 1, 4)),
    "a point on a map": {"type": "array", "prefixItems": [NUMBER, NUMBER], "items": False, "minItems": 2},
    "a book, whose subtitle may be null": record(title=TEXT, subtitle={"type": ["string", "null"]}),
    "a pet": {"anyOf": [record(kind={"const": "cat"}, lives=WHOLE), record(kind={"const": "dog"}, breed=TEXT)]},
    "a shape": {"oneOf": [record(kind={"const": "circle"}, r=NUMBER), record(kind={"const": "square"}, side=NUMBER)]},
    "a short linked list": record(value=WHOLE, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    "a trip": record(start={"$ref": "#/$defs/place"}, end={"$ref": "#/$defs/place"})
    | {"$defs": {"place": record(city=TEXT)}},
    "prices of fruit": {"type": "object", "additionalProperties": NUMBER, "maxProperties": 4},
    "a dice roll": WHOLE | {"minimum": 1, "maximum": 6},
    "a year that is a multiple of four": record(year=WHOLE | {"multipleOf": 4, "minimum": 1900, "maximum": 2100}),
    "settings": {"type": "object", "properties": {"dark": FLAG, "size": WHOLE, "font": TEXT}},
    "a headline": record(headline=TEXT | {"minLength": 10, "maxLength": 60}),
    "a city, with Japanese keys": record(**{"\u90fd\u5e02": TEXT, "\u4eba\u53e3": WHOLE}),
    "a two by two matrix": some(some(WHOLE, 2, 2), 2, 2),
}


def ask(client: httpx.Client, subject: str, schema: dict[str, Any] | None, **more: Any) -> dict[str, Any]:
    text = f"Make up an example of {subject}, as JSON that fits this schema: {json.dumps(SCHEMAS.get(subject, schema))}"
    format = {"type": "json_schema", "json_schema": {"schema": schema}} if schema else None
    body = {"messages": [{"role": "user", "content": text}], "response_format": format} | more
    return client.post("/generate", json=body).raise_for_status().json()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    client, valid, cut = httpx.Client(base_url=parser.parse_args().url, timeout=600), 0, 0
    for subject, schema in SCHEMAS.items():
        validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
        with ThreadPoolExecutor(SAMPLES) as pool:
            replies = [pool.submit(ask, client, subject, schema, seed=seed, max_tokens=400) for seed in range(SAMPLES)]
        for seed, reply in enumerate(each.result() for each in replies):
            if reply["finish_reason"] == "stop" and validator.is_valid(json.loads(reply["text"])):
                valid += 1
            else:
                cut += reply["finish_reason"] == "length"
                print(f"{subject}, seed {seed}, {reply['finish_reason']}: {reply['text'][:200]}")
    print(f"valid: {valid} of {SAMPLES * len(SCHEMAS)}; cut by max_tokens: {cut}")

    ratios = []
    for seed, (subject, schema) in enumerate(SCHEMAS.items()):
        if "$ref" not in json.dumps(schema):
            # A long list of them, so that both replies have the same number of tokens.
            options = {"seed": seed, "max_tokens": TIMED_TOKENS, "ignore_eos": True}
            held, free = (ask(client, subject, each, **options)["timing"] for each in (some(schema, 99, 99), None))
            ratios.append(free["per_token_seconds"] / held["per_token_seconds"])
    print(
        f"constrained speed over free: median {statistics.median(ratios):.2f}, {min(ratios):.2f} to {max(ratios):.2f}"
    )


if __name__ == "__main__":
    main()
