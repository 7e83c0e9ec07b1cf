"""What `kvkeep compare` will read, and under which policies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kvkeep.errors import InputError
from kvkeep.evaluation.compare.candidates import candidates, check_budgets, default_budgets, with_sizes
from kvkeep.evaluation.sequences import cut, first_tokens, opening
from kvkeep.models.load import Model
from kvkeep.policies.base import Policy
from kvkeep.policies.positional import Full

DEFAULT_TOKENS, MOST_TOKENS = 2048, 1 << 18
FEWEST_SCORED = 16


@dataclass(frozen=True)
class Plan:
    sources: list[str]  # the text that each sequence is from
    sequences: list[list[int]]  # all of one length
    start: int  # the first token scored in each
    policies: list[Policy]  # the reference first
    specs: list[Policy]  # those after the reference, with only their size filled in
    baselines: list[Policy]  # those of the policies that the others are paired with

    @property
    def tokens(self) -> int:
        return len(self.policies) * sum(map(len, self.sequences))


def plan_comparison(
    model: Model,
    texts: Mapping[str, str],
    policies: Sequence[Policy],
    budgets: Sequence[int] = (),
    start: int | None = None,
    end: int | None = None,
    sequences: int | None = None,
    against: Policy | None = None,
    reference: Policy | None = None,
    allows_recall: bool = False,
) -> Plan:
    """Fill in the defaults, and refuse what cannot be measured before any time is spent. `texts` are by source.

    Recall has no effect on these figures, so it is allowed only in specs that will also be tried on lookups.
    """
    context, has_shares = model.shape.context, bool(model.shares)
    reference = (reference or Full()).resolve(context, has_shares=has_shares)
    found = _cut_texts(model, texts, end, sequences, can_pass_context=reference.limit is not None)
    length = len(found[0][1])
    named = [*policies, against] if against else policies
    check_budgets(named, budgets)
    sizes = budgets or default_budgets(min(length, context))
    tried = candidates(named, sizes, context, has_shares)
    if against:
        baselines = candidates([against], sizes, context, has_shares)
    else:
        baselines = [policy for policy in tried if policy.name == "sink"]
    largest = max(tried, key=lambda policy: policy.limit or 0)
    assert largest.limit
    if largest.limit >= length - 1:
        raise InputError(
            f"{largest} would evict nothing that matters from {length} tokens of {', '.join(texts)}; "
            "give a smaller cache, a longer text or a larger --end"
        )
    if not allows_recall and (recalling := next((each for each in (reference, *tried) if each.recall_tokens), None)):
        raise InputError(
            f"{recalling}: recall happens between turns, and this reads one prompt; leave it out", "policy"
        )
    start = start or min(largest.limit, length // 2)
    if length - start < FEWEST_SCORED:
        raise InputError(f"tokens {start} to {length} are fewer than {FEWEST_SCORED} to score; lower --start", "start")
    specs = {str(each.resolve(context, has_shares=has_shares)): each for each in with_sizes(named, sizes, context)}
    sources, tokens = [source for source, _ in found], [tokens for _, tokens in found]
    return Plan(sources, tokens, start, [reference, *tried], list(specs.values()), baselines)


def _cut_texts(
    model: Model, texts: Mapping[str, str], end: int | None, count: int | None, can_pass_context: bool
) -> list[tuple[str, list[int]]]:
    """Return each sequence with its source. `count` is for each text."""
    context, tokenizer, shortest = model.shape.context, model.tokenizer, 2 * FEWEST_SCORED
    length = end or min(DEFAULT_TOKENS, context)
    if length < shortest or (length > context and not can_pass_context):
        reach = "full can read no further, so use --sequences for more text, or a --reference that evicts"
        raise InputError(f"--end must be from {shortest} to the model's context of {context}; {reach}", "end")
    most = count or max(1, DEFAULT_TOKENS // length)
    if (total := most * len(texts)) * length > MOST_TOKENS:
        raise InputError(f"{total:,} x {length:,} tokens is more than {MOST_TOKENS:,}; lower --sequences or --end")
    encoded = {source: first_tokens(tokenizer, text, source, most * length) for source, text in texts.items()}
    if not end:
        length = max(shortest, min(length, len(opening(tokenizer)) + min(map(len, encoded.values()))))
    found = []
    for source, tokens in encoded.items():
        if len(own := cut(tokenizer, tokens, length)[:most]) < (count or 1):
            remedy = "give a longer text" + (", or lower --end or --sequences" if end or count else "")
            problem = f"{source} has {len(tokens):,} tokens, too few for {count or 1} x {length:,}"
            raise InputError(f"{problem}; {remedy}", "text")
        found += [(source, sequence) for sequence in own]
    return found
