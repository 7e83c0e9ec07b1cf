"""The formats of thoughts and of calls that kvkeep knows.

A template that writes calls as JSON in any other frame needs no row here: `rendering/tool_style.py` finds its frame.
"""

from collections.abc import Mapping
from typing import NamedTuple

from kvkeep.chat.formats.calls import CallFormat
from kvkeep.chat.formats.gemma import GemmaArguments
from kvkeep.chat.formats.notation import LooseJson
from kvkeep.chat.formats.parameter_tags import ParameterTags
from kvkeep.chat.formats.python import PythonArguments
from kvkeep.text.thought import Thought


class ThoughtFormat(NamedTuple):
    """How a family of models marks its reasoning, and how that reasoning is turned off."""

    sign: str  # a template that contains this text has the format
    marks: Thought
    empty: str  # a prompt that ends in this keeps the model from thinking. "" if its templates all have a switch.
    efforts: Mapping[str, str] = {}  # the model's nearest level, for each `reasoning_effort` that it lacks


ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
THOUGHTS = (
    ThoughtFormat("</think>", Thought("<think>", "</think>"), "<think>\n\n</think>\n\n"),
    ThoughtFormat("[/THINK]", Thought("[THINK]", "[/THINK]"), "[THINK][/THINK]"),
    ThoughtFormat("<channel|>", Thought("<|channel>thought", "<channel|>", may_recur=True), ""),
    ThoughtFormat(
        FINAL,
        Thought(ANALYSIS, "<|end|>", answer=FINAL),
        f"{ANALYSIS}<|end|><|start|>assistant",
        {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"},
    ),
)

# The format that kvkeep teaches to a model whose template has no tools. Qwen3 and many others have it too.
DEFAULT_FORMAT = CallFormat(
    ('<tool_call>\n{"name": "',),
    ('", "arguments": ',),
    ('}\n</tool_call>\n<tool_call>\n{"name": "',),
    ("}\n</tool_call>",),
)
QWEN_CODER = CallFormat(
    ("<tool_call>\n<function=", "<function="),  # Qwen3-Coder often leaves out the first tag
    (">\n",),
    ("\n</tool_call>\n<tool_call>\n<function=",),
    ("\n</tool_call>",),
    ParameterTags(),
)
GEMMA = CallFormat(
    ("<|tool_call>call:",), ("{",), ("<tool_call|><|tool_call>call:",), ("<tool_call|>",), GemmaArguments()
)
LFM = CallFormat(("<|tool_call_start|>[",), ("(",), (", ", ","), ("]<|tool_call_end|>",), PythonArguments())
MISTRAL = CallFormat(("[TOOL_CALLS]",), ("[ARGS]",), ("[TOOL_CALLS]",), ("",), LooseJson())
# A call is a message of its own. Its header names the tool before or after the channel, and may name a type.
HARMONY = CallFormat(
    (" to=functions.", "<|channel|>commentary to=functions.", "<|channel|>analysis to=functions."),
    tuple(
        f"{channel}{kind}<|message|>"
        for channel in ("<|channel|>commentary", "<|channel|>analysis", "")
        for kind in (" json", " <|constrain|>json", "<|constrain|>json", " code", "")
    ),
    (),
    ("",),
    LooseJson(),
)
LLAMA = CallFormat(
    tuple(f'{tag}{{{kind}"name": "' for tag in ("", "<|python_tag|>") for kind in ("", '"type": "function", ')),
    ('", "parameters": ', '", "arguments": '),
    (),
    ("}",),
    LooseJson(),
    is_loose=True,
)
PHI = CallFormat(
    ('<|tool_call|>[{"name": "', 'functools[{"name": "', '[{"name": "'),
    ('", "arguments": ', '", "parameters": '),
    ('}, {"name": "',),
    ("}]<|/tool_call|>", "}]"),
    LooseJson(),
    is_loose=True,
)
CALL_FORMATS = (QWEN_CODER, GEMMA, LFM, MISTRAL, HARMONY, LLAMA, PHI)
# Some templates of these families show tools but no calls. A token in the vocabulary then tells the format.
KNOWN_BY_TOKEN = {"<|tool_call_start|>": LFM, "<|/tool_call|>": PHI}
