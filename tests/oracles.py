"""Independent answers: transformers under explicit masks, and brute force on its modules."""

import functools
from collections import defaultdict

import numpy as np
import torch
import transformers
from transformers.models.llama.modeling_llama import rotate_half


@functools.cache
def peer(folder):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, dtype=torch.float32, attn_implementation="eager").eval().requires_grad_(False)


def visible(count, window, pinned=()):
    query, key = torch.arange(count)[:, None], torch.arange(count)
    return (key <= query) & ((key > query - window) | torch.isin(key, torch.tensor(list(pinned))))


def masked_logprobs(folder, tokens, mask=None):
    """[tokens - 1, vocabulary], with original positions."""
    bias = None if mask is None else torch.zeros(mask.shape).masked_fill(~mask, -torch.inf)[None, None]
    return peer(folder)(torch.tensor([tokens]), attention_mask=bias).logits[0, :-1].log_softmax(-1)


class BruteForce:
    """A Llama that reads one token at a time. It keeps every K/V and every attention weight there has been.

    `kept[layer, head]` lists the positions that a head sees; they are rotated by their index in that list.
    """

    def __init__(self, folder):
        self.model = peer(folder)
        config = self.model.config
        self.group = config.num_attention_heads // config.num_key_value_heads
        self.heads = [(i, j) for i in range(config.num_hidden_layers) for j in range(config.num_key_value_heads)]
        self.kept, self.keys, self.values = ({head: [] for head in self.heads} for _ in range(3))
        self.attention = {head: defaultdict(dict) for head in self.heads}  # [key][query]
        self.position = 0

    def rotated(self, vectors, slots):
        cos, sin = self.model.model.rotary_emb(vectors, torch.tensor([list(slots)]))
        return vectors * cos[0] + rotate_half(vectors) * sin[0]

    def rotated_keys(self, head):
        return self.rotated(torch.stack([self.keys[head][at] for at in self.kept[head]]), range(len(self.kept[head])))

    def keep_only(self, wanted):
        self.kept = {head: [at for at in kept if wanted(at)] for head, kept in self.kept.items()}

    def read(self, token):
        x = self.model.model.embed_tokens.weight[token]
        for index, layer in enumerate(self.model.model.layers):
            own, normed, mixed = layer.self_attn, layer.input_layernorm(x), []
            queries, keys, values = (f(normed).view(-1, own.head_dim) for f in (own.q_proj, own.k_proj, own.v_proj))
            for kv_head, group in enumerate(queries.split(self.group)):
                head = index, kv_head
                self.keys[head].append(keys[kv_head])
                self.values[head].append(values[kv_head])
                kept = self.kept[head] = [*self.kept[head], self.position]
                group = self.rotated(group, [len(kept) - 1] * self.group)
                weights = (group @ self.rotated_keys(head).T * own.scaling).softmax(-1)
                for at, weight in zip(kept, weights.mean(0).tolist(), strict=True):
                    self.attention[head][at][self.position] = weight
                mixed.append(weights @ torch.stack([self.values[head][at] for at in kept]))
            x = x + own.o_proj(torch.cat(mixed).flatten())
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        self.position += 1
        return self.model.lm_head(self.model.model.norm(x)).log_softmax(-1)

    def read_positional(self, token, window, pinned=()):
        self.keep_only(lambda at: at in pinned or at > self.position - window)
        return self.read(token)

    def received(self, head, queries):
        rows = (self.attention[head][at].items() for at in self.kept[head])
        return np.array([sum(weight for query, weight in row if query >= self.position - queries) for row in rows])

    def scores(self, name, head):
        if name == "h2o":
            return self.received(head, self.position)
        if name == "tova":
            return np.mean([self.received(other, 1) for other in self.heads if other[0] == head[0]], 0)
        if name == "snapkv":
            return np.convolve(self.received(head, 32), np.ones(5) / 5, "same")
        if name == "knorm":
            return np.array([-float(self.keys[head][at].norm()) for at in self.kept[head]])
        if name == "keydiff":
            keys = self.rotated_keys(head)
            return -torch.cosine_similarity(keys, (keys / keys.norm(dim=-1, keepdim=True)).mean(0)[None]).numpy()
        size = len(self.heads), len(self.kept[head])
        return np.random.default_rng([0, self.position - 1]).random(size, np.float32)[self.heads.index(head)]

    def read_scored(self, token, name, budget, first, window, stride):
        if len(self.kept[0, 0]) == budget:
            for head, scores in [(head, self.scores(name, head)) for head in self.heads]:
                kept = self.kept[head]
                open_to_eviction = [pair for pair in zip(scores, kept[:-window], strict=False) if pair[1] >= first]
                evicted = {at for _, at in sorted(open_to_eviction)[:stride]}
                self.kept[head] = [at for at in kept if at not in evicted]
        return self.read(token)
