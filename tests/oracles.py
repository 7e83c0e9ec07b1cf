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

    `kept[layer, head]` lists the positions that a head sees; they are rotated by their index in that list. With
    `true_distances` they are rotated by their position, counted from `origin`.
    """

    def __init__(self, folder, true_distances=False):
        self.model, self.true_distances, self.origin = peer(folder), true_distances, 0
        config = self.model.config
        self.group = config.num_attention_heads // config.num_key_value_heads
        self.heads = [(i, j) for i in range(config.num_hidden_layers) for j in range(config.num_key_value_heads)]
        self.kept, self.keys, self.values, self.queries = ({head: [] for head in self.heads} for _ in range(4))
        self.biases, self.tokens = {head: defaultdict(float) for head in self.heads}, []
        self.attention = {head: defaultdict(dict) for head in self.heads}  # [key][query]
        self.position = 0

    def rotated(self, vectors, slots):
        cos, sin = self.model.model.rotary_emb(vectors, torch.tensor([list(slots)]))
        return vectors * cos[0] + rotate_half(vectors) * sin[0]

    def rotary_positions(self, head):
        kept = self.kept[head]
        return [max(0, at - self.origin) for at in kept] if self.true_distances else range(len(kept))

    def rotated_keys(self, head):
        return self.rotated(torch.stack([self.keys[head][at] for at in self.kept[head]]), self.rotary_positions(head))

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
                self.queries[head].append(group * own.scaling)
                group = self.rotated(group, [self.rotary_positions(head)[-1]] * self.group)
                biases = torch.tensor([self.biases[head][at] for at in kept])
                weights = (group @ self.rotated_keys(head).T * own.scaling + biases).softmax(-1)
                for at, weight in zip(kept, weights.mean(0).tolist(), strict=True):
                    self.attention[head][at][self.position] = weight
                mixed.append(weights @ torch.stack([self.values[head][at] for at in kept]))
            x = x + own.o_proj(torch.cat(mixed).flatten())
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        self.position += 1
        self.tokens.append(token)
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

    def evict(self, scores, shares, mean, first, window):
        """Keep `mean` entries a head, in proportion to `shares`. Both arguments are by head. Returns what was held."""
        before, protected = self.kept, {}
        for head, kept in before.items():
            protected[head] = {at for at in kept if at < first} | set(kept[len(kept) - window :])
        bounds = [(max(1, len(protected[head])), len(before[head])) for head in self.heads]
        counts = divide(mean * len(self.heads), [shares[head] for head in self.heads], bounds)
        self.kept = {}
        for head, count in zip(self.heads, counts, strict=True):
            ranked = sorted(
                (at in protected[head], score, at) for at, score in zip(before[head], scores[head], strict=True)
            )
            self.kept[head] = sorted(at for _, _, at in ranked[-count:])
        self.origin = max(0, self.position - self.model.config.max_position_embeddings // 2)
        return before


def divide(total, shares, bounds):
    """Whole numbers in proportion to the shares, within their bounds, by bisection and largest remainders."""

    def at_level(level):
        return [min(max(level * share, low), high) for share, (low, high) in zip(shares, bounds, strict=True)]

    low, high = 0.0, 1e12
    for _ in range(200):
        level = (low + high) / 2
        low, high = (level, high) if sum(at_level(level)) < total else (low, level)
    exact = [round(each, 7) for each in at_level(high)]
    counts = list(map(int, exact))
    for index in sorted(range(len(counts)), key=lambda i: round(counts[i] - exact[i], 6))[: total - sum(counts)]:
        counts[index] += 1
    return counts
