"""Tiny random checkpoints, made by transformers, and short ways to run them."""

import dataclasses
import functools
import json
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from kvkeep.engine.engine import Engine
from kvkeep.engine.log import Switch
from kvkeep.engine.plan import Generation, plan_turn
from kvkeep.engine.reader import copy_of
from kvkeep.engine.turn import Turn
from kvkeep.models.load import load_model
from kvkeep.policies.registry import Registry
from kvkeep.session.live import LiveSession
from kvkeep.session.state import State

POLICIES = Registry()
POSITIONAL = ["full", "window:window=7", "sink:first=3,window=9", "block:start=5,size=4,window=6"]
SCORED_NAMES = ["h2o", "tova", "snapkv", "keydiff", "knorm", "random"]
FADE = "fade:budget=20,first=2,window=5,stride=3,half_life=9"
SCORED = [*(f"{name}:budget=20,first=2,window=5,stride=3" for name in SCORED_NAMES), FADE]
BACKENDS = ["auto", "reference"]
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCABULARY = 256 + len(SPECIAL)
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
FAMILIES = {
    "llama": SIZES,
    "mistral": SIZES | {"sliding_window": 11, "head_dim": 80},
    "qwen2": SIZES | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3": SIZES | {"head_dim": 32, "tie_word_embeddings": True},
    "smollm3": SIZES | {"num_hidden_layers": 4, "pad_token_id": 0},
    "gemma3_text": SIZES
    | {"num_hidden_layers": 6, "head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 9}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "phi3": SIZES
    | {
        "num_attention_heads": 6,
        "pad_token_id": 0,
        "original_max_position_embeddings": 256,
        "partial_rotary_factor": 0.75,
    }
    | {
        "rope_scaling": {
            "rope_type": "longrope",
            "short_factor": [1, 1.5, 3],
            "long_factor": [2, 4, 8],
            "attention_factor": 1.2,
        }
    },
    "gpt2": {"n_embd": 40, "n_layer": 2, "n_head": 4, "n_positions": 128},
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
QWEN3_5 = SIZES | {"model_type": "qwen3_5_text", "num_hidden_layers": 4, "full_attention_interval": 2, "head_dim": 32}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 20}
QWEN3_5 |= {"linear_value_head_dim": 40}
LFM2 = SIZES | {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2}
GEMMA4 = SIZES | {"model_type": "gemma4_text", "head_dim": 16, "global_head_dim": 32, "sliding_window": 9}
GEMMA4 |= {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}
GEMMA4 |= {"final_logit_softcapping": 3.0, "vocab_size_per_layer_input": VOCABULARY}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 32}
NEWER_FAMILIES = {
    "qwen3_moe": SIZES | EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": True},
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": QWEN3_5 | EXPERTS | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 40},
    "lfm2": LFM2 | {"conv_bias": True, "block_auto_adjust_ff_dim": False},
    "lfm2_moe": LFM2 | EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "gemma4": GEMMA4 | {"hidden_size_per_layer_input": 12, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_moe": GEMMA4
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 24},
    "gpt_oss": SIZES
    | {"num_hidden_layers": 4, "head_dim": 16, "sliding_window": 9, "hidden_size": 64, "intermediate_size": 32}
    | {"num_local_experts": 5, "num_experts_per_tok": 2, "swiglu_limit": 1.5}
    | {"rope_parameters": YARN | {"truncate": False}},
    "ministral3": SIZES
    | {"head_dim": 16}
    | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}},
}
FAMILIES |= NEWER_FAMILIES
_folders = tempfile.TemporaryDirectory(prefix="kvkeep-tests-")


def save_byte_tokenizer(folder):
    """One token for each byte, after the special ones."""
    alphabet = SPECIAL + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({text: id for id, text in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(Path(folder) / "tokenizer.json"))


def make_checkpoint(folder, family="llama", dtype=torch.float32, shard_size="1GB", seed=0, **changes):
    settings = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 2} | FAMILIES[family] | changes
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(**{"model_type": family} | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # The default weights are so small that attention is uniform and norms and biases do nothing.
    learned = [buffer for name, buffer in model.named_buffers() if name.endswith(("layer_scalar", "expert_bias"))]
    for parameter in (*model.parameters(), *learned):
        parameter.data.add_(0.15 * torch.randn_like(parameter))
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # by default a delta net forgets within a token or two
            parameter.data.sub_(4)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    save_byte_tokenizer(folder)
    return str(folder)


def edit_config(folder, change):
    path = Path(folder) / "config.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def edit_tensors(folder, change):
    path = Path(folder) / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in change(load_file(path)).items()}, path, {"format": "pt"})


@functools.cache
def checkpoint(family="llama", **changes):
    return make_checkpoint(tempfile.mkdtemp(dir=_folders.name), family, **changes)


@functools.cache
def chat_checkpoint(family="llama", **changes):
    folder = make_checkpoint(tempfile.mkdtemp(dir=_folders.name), family, **changes)
    Path(folder, "tokenizer_config.json").write_text(json.dumps({"chat_template": CHATML}))
    return folder


def with_shares(model):
    """As if it had been calibrated, with very unequal heads."""
    return dataclasses.replace(model, shares=tuple([7, 2, 31, 13][at % 4] for at in range(model.shape.cache_heads)))


@functools.cache
def tiny_chat(family="llama", **changes):
    return with_shares(load_model(chat_checkpoint(family, **changes), device="cpu", threads=1))


@functools.cache
def tiny(family="llama", backend="auto", weights="auto", kv="auto", **changes):
    folder = checkpoint(family, **changes)
    return with_shares(load_model(folder, backend=backend, weights=weights, kv=kv, device="cpu", threads=2))


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(len(SPECIAL), VOCABULARY, count).tolist()


class Session(LiveSession):
    """A session without messages, for tests of the engine."""

    @property
    def log(self):
        return self.state.log

    @property
    def figures(self):
        return self.state.cache

    @property
    def loaded(self):
        return self.cache.loaded

    def copy(self):
        copy = Session(self.state)
        copy.cache = self.cache and copy_of(self.cache)
        return copy


def new_turn(
    model,
    session,
    prompt,
    policy,
    rebuild=False,
    pins=None,
    skims=(),
    roles=(),
    recall=None,
    observer=None,
    **generation,
):
    """The turn's `session` takes its result when it ends."""
    session, policy = session or Session(), POLICIES.parse(policy) if isinstance(policy, str) else policy
    log, policy = session.log, policy.resolve(model.shape.context, has_shares=bool(model.shares))
    pins = log.pins_before(len(log.tokens)) if pins is None else pins
    switch = Switch(
        0, policy, "rebuild" if rebuild else "switch", model.shares if policy.wants_calibration else None, pins
    )
    generation = Generation(**{"ignore_eos": True, "logprobs": True} | generation)
    plan = plan_turn(model.shape, log, session.figures, switch, prompt, generation, roles, skims)
    plan = dataclasses.replace(plan, observe_from=len(log.tokens) + 1) if observer else plan
    turn = Turn(model, plan.with_recall(recall) if recall else plan)
    turn.session, turn.observer = session, observer
    turn.on_leave = lambda: session.take_back(turn, turn.state and State(turn.log, cache=turn.state))
    session.lend_to(turn)
    session.hand_over()
    return turn


def run(model, prompt, policy, session=None, **options):
    turn = new_turn(model, session, prompt, policy, **options)
    Engine(model).run([turn])
    return turn


def output(turn):
    return [(token.id, token.logprob) for token in turn.tokens]


def logprobs(model, tokens, policy, session=None):
    """[tokens - 1, vocabulary]: the distribution after each token but the last."""
    rows = []
    run(model, tokens, policy, session, observer=lambda _, logits: rows.append(torch.tensor(logits)))
    return torch.cat(rows).log_softmax(-1)


def held(session):
    """The read indices in each head."""
    contents = session.loaded.cache.contents()
    return [each.tolist() for each in np.split(contents.all_read_indices(), contents.counts.cumsum()[:-1])]


@functools.cache
def embedding_checkpoint():
    folder = tempfile.mkdtemp(dir=_folders.name)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.BertModel(transformers.BertConfig(vocab_size=VOCABULARY, **sizes)).save_pretrained(folder)
    save_byte_tokenizer(folder)
    return folder
