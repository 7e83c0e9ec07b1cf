"""A reply is taken apart in the same way, however its text is divided among tokens."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from kvkeep.chat.formats.families import DEFAULT_FORMAT
from kvkeep.chat.replies.parser import ReplyParser
from kvkeep.chat.replies.parts import message_of
from kvkeep.chat.replies.rules import ReplyForm, ReplyRules, Tool
from kvkeep.text.thought import Thought

TEXT = st.lists(st.sampled_from(["a", " ", "\n", "<", "</think", "<tool_call>", '"', "\\", "{", "}"]), max_size=6).map(
    "".join
)
CALLS = st.lists(
    st.tuples(st.sampled_from(["get", "get_all"]), st.dictionaries(TEXT, TEXT, max_size=2).map(json.dumps)), max_size=3
)
FORM = ReplyForm(
    ReplyRules(tools=(Tool("get", {}), Tool("get_all", {})), calling="auto"), Thought("<think>", "</think>")
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(TEXT, TEXT, CALLS, st.integers(1, 40))
def test_the_parts_come_back(thought, content, calls, size):
    text = f"<think>\n{thought}\n</think>\n\n{content}" + (
        DEFAULT_FORMAT.write([(name, json.loads(each)) for name, each in calls]) if calls else ""
    )
    parser = ReplyParser(FORM)
    parts = [part for at in range(0, len(text), size) for part in parser.add(9, text[at : at + size])]
    message = message_of([*parts, *parser.end()])
    assert (message.reasoning, message.content) == (thought.strip(), content.strip() if calls else content.lstrip())
    assert [(call.name, call.arguments) for call in message.calls] == calls
