"""Small chat templates in each family's format, and tiny models that have them and the family's tokens."""

import functools
import json
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import tokenizers
import transformers

from kvkeep.models.load import load_model
from tiny import VOCABULARY, checkpoint

_folders = tempfile.TemporaryDirectory()


class Family(NamedTuple):
    template: str | list
    special: list[str]
    ends: list[str]  # the end tokens: after an answer first, and after calls last
    calls: str  # CALLS, as the model writes them after any thought
    thought: str = ""  # "Hm." before calls, as the model writes it
    answer: str = "{}"
    plain: tuple[str, ...] = ()  # added tokens that are not special
    reasoning_field: str = "reasoning_content"
    call_count: int = 2


PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer", "minimum": 1},
    "hourly": {"type": "boolean"},
    "units": {"type": "array", "items": {"type": "object", "properties": {"of": {"enum": ["rain", "wind"]}}}},
    "zip": {"type": "string"},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks.", "parameters": parameters}}
    for name, parameters in [
        ("weather", {"type": "object", "properties": PROPERTIES, "required": ["city"]}),
        ("clock", {"type": "object", "properties": {}}),
    ]
]
ARGUMENTS = {"city": "Troms\u00f8, {N}", "days": 2, "hourly": True, "units": [{"of": "rain"}], "zip": "9008"}
CALLS = [("weather", ARGUMENTS), ("clock", {})]
AS_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)

EACH_CALL = "{% for each in m.tool_calls %}{% set c = each.function %}"
LAST_QUESTION = (
    "{% set ns = namespace(asked=-1) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.asked = loop.index0 %}{% endif %}{% endfor %}"
)
TOOLS_FIRST = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
REFUSE_LATER_SYSTEM = "{{ raise_exception('system first') if m.role == 'system' and not loop.first }}"


def chatml(body, start=TOOLS_FIRST, prompt=""):
    each = "{% for m in messages %}<|im_start|>{{ m.role }}\n" + body + "<|im_end|>\n{% endfor %}"
    return start + each + "<|im_start|>assistant{{ '\\n' }}" + prompt


LOOP_THOUGHT = "{% if m.role == 'assistant' and loop.index0 > ns.asked %}"
QWEN_THOUGHT = LOOP_THOUGHT + "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
QWEN_PROMPT = "<think>{{ '\\n\\n</think>\\n\\n' if enable_thinking is false else '\\n' }}"
QWEN_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
TAGGED_CALLS = (
    EACH_CALL
    + "{{ '\\n' if not loop.first }}<tool_call>\n<function={{ c.name }}>\n{% for k, v in c.arguments | items %}"
    "<parameter={{ k }}>\n{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>{% endfor %}"
)
JSON_CALLS = (
    EACH_CALL + "{{ '\\n' if not loop.first }}<tool_call>\n"
    '{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}\n</tool_call>{% endfor %}'
)
WRITTEN_JSON_CALLS = (
    f'<tool_call>\n{{"name": "weather", "arguments": {AS_JSON}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
)
# Results and any text of the calling reply stay within the model's turn.
GEMMA_4 = (
    "{% macro show(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v | dictsort %}{{ k }}:{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    "{% if tools %}<|turn>system\n{{ show(tools) }}<turn|>\n{% endif %}"
    "{% set ns = namespace(open=false) %}{% for m in messages %}{% if m.role != 'tool' %}{% set at = loop.index %}"
    "{% if not (ns.open and m.role == 'assistant') %}<|turn>{{ m.role }}\n{% endif %}"
    "{% if m.reasoning_content and m.tool_calls %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}"
    + EACH_CALL + "<|tool_call>call:{{ c.name }}{{ show(c.arguments) }}<tool_call|>{% endfor %}"
    + EACH_CALL + "{% for r in messages[at:at + loop.length] if r.tool_call_id == each.id %}"
    "<|tool_response>{{ c.name }}={{ show(r.content) }}<tool_response|>{% endfor %}{% endfor %}"
    "{{ m.content | trim }}{% set ns.open = m.tool_calls and not m.content %}{% if not ns.open %}<turn|>\n{% endif %}"
    "{% endif %}{% endfor %}{% if messages[-1].role != 'tool' %}<|turn>assistant\n{% endif %}"
)  # fmt: skip
# It shows only the first message of the system's, and only a reply's first call.
HARMONY = (
    "{% set ns = namespace(tool=none) %}<|start|>system<|message|>Effort: {{ reasoning_effort }}"
    "{% for t in tools or [] %}{{ t.function.name + ': ' + t.function.description }}{% endfor %}<|end|>"
    "{% for m in messages %}{% if m.tool_calls %}{% set c = m.tool_calls[0].function %}{% set ns.tool = c.name %}"
    "{{ raise_exception('not both') if m.thinking and m.content }}{% if m.thinking or m.content %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking or m.content }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ c.name }}<|channel|>commentary json"
    "<|message|>{{ c.arguments | tojson }}<|call|>"
    "{% elif m.role == 'tool' %}<|start|>{{ 'functions.' + ns.tool }}<|message|>{{ m.content | tojson }}<|end|>"
    "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>"
    "{% elif m.role == 'user' or loop.first %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}<|start|>assistant"
)
# The user and the assistant must take turns, and a reply that has calls is no turn.
MINISTRAL = (
    "{% set ns = namespace(turns=0) %}{% for m in messages %}" + REFUSE_LATER_SYSTEM +
    "{% if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{{ raise_exception('take turns') if (m.role == 'user') != (ns.turns is even) }}{% set ns.turns = ns.turns + 1 %}"
    "{% endif %}{% if m.role == 'system' %}[SYSTEM_PROMPT]{{ m.content }}[/SYSTEM_PROMPT]{% elif m.role == 'user' %}"
    "{% if tools and ns.turns == 1 %}{{ tools | tojson }}{% endif %}[INST]{{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]{% else %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}"
    + EACH_CALL + "[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}{% endfor %}</s>{% endif %}{% endfor %}"
)  # fmt: skip
LLAMA_3 = (
    "{% if tools %}<|start|>system\n{{ tools | tojson }}<|eot_id|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}" + EACH_CALL +
    "{{ raise_exception('one call') if not loop.first }}"
    '{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}{% endfor %}<|eot_id|>{% endfor %}'
    "<|start|>assistant{{ '\\n' }}"
)  # fmt: skip
PHI_4 = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}"
    "<|end|>{% endfor %}<|assistant|>"
)
# The system message goes into the first of the user's, and then roles must alternate.
GEMMA_3 = (
    "{% set rule = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}"
    "{% for m in messages[(1 if rule else 0):] %}"
    "{{ raise_exception('take turns') if m.role != loop.cycle('user', 'assistant') }}"
    "<|im_start|>{{ m.role }}\n{{ rule if loop.first }}{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant{{ '\\n' }}"
)
LFM_TOKENS = ["<|tool_call_start|>", "<|tool_call_end|>"]
LFM_CALLS = (
    '<|tool_call_start|>[weather(city="Troms\u00f8, {N}", days=2, hourly=True, units=[{"of": "rain"}], zip="9008"), '
    "clock()]<|tool_call_end|>"
)
FAMILIES = {
    "Qwen3.5": Family(
        chatml(
            REFUSE_LATER_SYSTEM + QWEN_THOUGHT + "{{ m.content }}" + TAGGED_CALLS,
            LAST_QUESTION + "{{ raise_exception('no question') if ns.asked < 0 }}" + TOOLS_FIRST,
            QWEN_PROMPT,
        ),
        [],
        ["<|im_end|>"],
        "<tool_call>\n<function=weather>\n<parameter=city>\nTroms\u00f8, {N}\n</parameter>\n<parameter=days>\n2\n"
        '</parameter>\n<parameter=hourly>\nTrue\n</parameter>\n<parameter=units>\n[{"of": "rain"}]\n</parameter>\n'
        "<parameter=zip>\n9008\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=clock>\n</function>\n</tool_call>",
        "Hm.\n</think>\n\n",
        "Hm.\n</think>\n\n{}",
        QWEN_TAGS,
    ),
    "Qwen3": Family(
        chatml(
            "{% if m.reasoning_content %}" + QWEN_THOUGHT + "{% endif %}{{ m.content }}" + JSON_CALLS,
            LAST_QUESTION + TOOLS_FIRST,
        ),
        [],
        ["<|im_end|>"],
        WRITTEN_JSON_CALLS,
        "<think>\nHm.\n</think>\n\n",
        "<think>\nHm.\n</think>\n\n{}",
        QWEN_TAGS,
    ),
    "Gemma 4": Family(
        GEMMA_4,
        [
            *("<|turn>", "<turn|>", "<|channel>", "<channel|>", '<|"|>'),
            *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
        ],
        ["<turn|>", "<|tool_response>"],
        '<|tool_call>call:weather{city:<|"|>Troms\u00f8, {N}<|"|>,days:2,hourly:true,units:[{of:<|"|>rain<|"|>}],'
        'zip:<|"|>9008<|"|>}<tool_call|><|tool_call>call:clock{}<tool_call|>',
        "<|channel>thought\nHm.\n<channel|>",
        "<|channel>thought\nHm.\n<channel|>{}",
    ),
    "gpt-oss": Family(
        HARMONY,
        ["<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|constrain|>", "<|return|>", "<|call|>"],
        ["<|return|>", "<|call|>"],
        f" to=functions.weather<|channel|>commentary json<|message|>{AS_JSON}",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>{}",
        reasoning_field="thinking",
        call_count=1,
    ),
    "LFM2.5": Family(
        chatml(
            "{% if m.thinking %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}{% if m.tool_calls %}"
            "<|tool_call_start|>[" + EACH_CALL + "{{ c.name }}({% for k, v in c.arguments.items() %}"
            "{{ k }}={{ v | tojson if v is iterable else v }}{{ ', ' if not loop.last }}{% endfor %})"
            "{{ ', ' if not loop.last }}{% endfor %}]<|tool_call_end|>{% endif %}"
        ),
        LFM_TOKENS,
        ["<|im_end|>"],
        LFM_CALLS,
        "<think>Hm.</think>",
        "<think>Hm.</think>{}",
        QWEN_TAGS[:2],
        "thinking",
    ),
    "Ministral 3": Family(
        MINISTRAL,
        [
            *("</s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[THINK]", "[/THINK]"),
            *("[TOOL_CALLS]", "[ARGS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
        ],
        ["</s>"],
        f"[TOOL_CALLS]weather[ARGS]{AS_JSON}[TOOL_CALLS]clock[ARGS]{{}}",
        "[THINK]Hm.[/THINK]",
        "[THINK]Hm.[/THINK]{}",
        reasoning_field="content",
    ),
    "Llama 3": Family(
        LLAMA_3,
        ["<|start|>", "<|eot_id|>", "<|eom_id|>", "<|python_tag|>"],
        ["<|eot_id|>", "<|eom_id|>", "<|eot_id|>"],
        f'{{"name": "weather", "parameters": {AS_JSON}}}',
        call_count=1,
    ),
    "a template for tools": Family(
        [
            {"name": "default", "template": chatml("{{ m.content }}", start="")},
            {"name": "tool_use", "template": chatml("!{{ m.content }}" + JSON_CALLS, prompt="!")},
        ],
        [],
        ["<|im_end|>"],
        WRITTEN_JSON_CALLS,
    ),
    # These two templates show no calls.
    "LFM2": Family(chatml("{{ m.content }}"), LFM_TOKENS, ["<|im_end|>"], LFM_CALLS),
    "Phi-4-mini": Family(
        PHI_4,
        ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"],
        ["<|end|>"],
        f'<|tool_call|>[{{"name": "weather", "arguments": {AS_JSON}}}, {{"name": "clock", "arguments": {{}}}}]'
        "<|/tool_call|>",
        plain=("<|tool|>", "<|/tool|>", "<|tool_call|>", "<|/tool_call|>"),
    ),
    # And this one has no tools.
    "Gemma 3": Family(GEMMA_3, [], ["<|im_end|>"], WRITTEN_JSON_CALLS),
}


@functools.cache
def model_of(name):
    """Return the family's tiny model, and transformers' tokenizer for it."""
    family, folder = FAMILIES[name], Path(tempfile.mkdtemp(dir=_folders.name))
    weights = checkpoint(vocab_size=VOCABULARY + 12, max_position_embeddings=4096, eos_token_id=None)
    shutil.copytree(weights, folder, dirs_exist_ok=True)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(family.special)
    tokenizer.add_tokens(list(family.plain))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": family.template}))
    ends = {"eos_token_id": list(map(tokenizer.token_to_id, family.ends))}
    (folder / "generation_config.json").write_text(json.dumps(ends))
    oracle = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=family.template)
    return load_model(str(folder), device="cpu", threads=1), oracle
