"""How a /v1 route treats each field of OpenAI, vLLM, SGLang, llama.cpp or /generate that it does not support.

A name with dots is a field within an object, or within each object of a list.
"""

from typing import Any

from kvkeep_server.api.unused_fields import EMPTY, Fates

# Labels, and settings for another server's bills, caches and transport.
INERT = """user metadata safety_identifier service_tier store access_programs storage_routing client_metadata request_id
prompt_cache_key prompt_cache_retention prompt_cache_options cache_prompt cache_control tools.cache_control keep_alive
stream_options.include_obfuscation tools.eager_input_streaming tools.function.eager_input_streaming
response_format.json_schema.name response_format.json_schema.strict response_format.strict text.format.strict
""".split()  # noqa: SIM905

HINTS: dict[str, tuple[Any, ...]] = {
    "verbosity": ("medium",),
    "text.verbosity": ("medium",),
    "reasoning.context": ("auto",),
    "reasoning.mode": ("standard",),
    "reasoning_format": ("auto", "deepseek"),
    "tools.allowed_callers": (["direct"],),
    "tools.tools.allowed_callers": (["direct"],),
    "web_search_options": (),  # even an empty one asks for a search
    "parallel_tool_calls": (True, False),  # on a route without tools
} | dict.fromkeys(
    "prediction personality max_tool_calls context_management image background_options".split(),  # noqa: SIM905
    EMPTY,
)

REFUSED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "max_tokens": (),
    "best_of": (1,),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "truncation": ("auto",),
    "add_generation_prompt": (True,),
    "truncate_prompt_tokens": (-1, 0),
    "skip_special_tokens": (True,),
    "prompt_logprobs": (),
    "add_special_tokens": (),
    "length_penalty": (1,),
    "tfs_z": (1,),
} | dict.fromkeys(
    """tools functions audio suffix echo top_logprobs use_beam_search continue_final_message pin chat_template
    chat_template_kwargs documents mirostat prompt messages max_completion_tokens session_id rebuild expect_position
    recall max_new_tokens max_output_tokens min_new_tokens stop_sequences top_a dynatemp_range mirostat_mode regex
    ebnf no_repeat_ngram_size custom_logit_processor logits_processors lora moderation background conversation
    previous_response_id structural_tag grammar_lazy prompt_cache_options.prewarm""".split(),  # noqa: SIM905
    EMPTY,
)

REMEDIES = {
    "n": "send one request for each reply",
    "functions": "send them as tools",
    "function_call": "send it as tool_choice",
    "conversation": "use previous_response_id",
    "session_id": "a chat is found by its history, and /generate has named sessions",
    "pin": "it is a field of a message",
    "recall": "it is a parameter of the policy, as in sink:window=256,recall=96",
    "regex": "send it as guided_regex",
    "ebnf": "send it as grammar",
}
FATES = Fates(INERT, HINTS, REFUSED, REMEDIES)
