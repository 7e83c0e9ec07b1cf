"""A turn's question or task outlasts all that follows it, and is recall's query."""

import pytest

from front_end import user
from scripted import CLOCK

FILLER = "".join(f"Line {at} says nothing of interest.\n" for at in range(45))
FACT = "The manager is Oyelaran Whitcombe.\n"
CALL = {"role": "assistant", "tool_calls": [CLOCK]}
POLICIES = ["sink:window=1024", "window:window=1024", "h2o:budget=1024", "fade:budget=1024", "auto:budget=1024"]


def chat(server, messages, policy, **more):
    body = {"policy": policy, "max_tokens": 4, "ignore_eos": True, "tool_choice": "none"} | more
    reply = server.ok("/v1/chat/completions", messages=messages, **body)
    path = f"/sessions/{reply['session_id']}"
    pieces = server.get(f"{path}/tokens").json()["pieces"]
    kept, recalled = server.get(path).json()["kept"], reply["cache"]["recalled"]
    assert reply["cache"]["evicted"] or reply["cache"]["skimmed"]
    return ["|".join("".join(pieces[start:end]) for start, end in spans) for spans in (kept, recalled)]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    "messages",
    [
        [user(f"Who is the manager?\n{FACT}{FILLER}")],
        [user(f"Who is the manager? {FACT}{FILLER}".replace("\n", " "))],
        [user("Who is the manager?"), user(FACT + FILLER)],
        [user(f"Read this.\n{FACT}{FILLER}Who is the manager?")],
    ],
    ids=["first line", "first sentence", "own message", "last line"],
)
def test_a_question_beside_a_long_text_stays_and_finds_its_answer(server, messages, policy):
    kept, recalled = chat(server, messages, f"{policy},recall=256")
    assert "Who is the manager?" in kept and "Whitcombe" in recalled


@pytest.mark.slow
@pytest.mark.parametrize("policy", POLICIES)
def test_a_question_outlasts_a_long_reply(server, policy):
    assert "Why is that?" in chat(server, [user("Why is that?")], policy, max_tokens=1500)[0]


@pytest.mark.slow
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("task", ["Fix the bug.", "Do all of this with care. " * 26])
@pytest.mark.parametrize("reminder", [[], [user("<reminder>Be brief.</reminder>")]])
def test_a_task_stays_until_its_loop_ends(server, policy, task, reminder):
    messages = [user(task)]
    for step in range(2):
        messages += [CALL, {"role": "tool", "content": f"{step} {FILLER}"}, *reminder]
        assert task in chat(server, messages, policy, tools=[CLOCK])[0]
    messages += [{"role": "assistant", "content": "Done."}, user("And now?"), CALL, {"role": "tool", "content": FILLER}]
    kept = chat(server, messages, policy, tools=[CLOCK])[0]
    assert task not in kept and "And now?" in kept


def test_the_open_question_searches_a_tools_result_once(server):
    policy, result = "sink:window=1024,recall=256", {"role": "tool", "content": f"MAX_RETRIES = 17\n\n{FILLER}"}
    messages = [user("What is MAX_RETRIES in config.py?"), CALL, result]
    assert "MAX_RETRIES = 17" in chat(server, messages, policy, tools=[CLOCK], max_tokens=0)[1]


def test_a_new_question_after_a_result_takes_the_tasks_place(server):
    messages = [user("Fix the bug."), CALL, {"role": "tool", "content": FACT + FILLER}, user("Who is the manager?")]
    assert "Whitcombe" in chat(server, messages, "sink:window=1024,recall=256", tools=[CLOCK])[1]
