"""The prompts on which speculation is timed."""

PASSAGE = (
    "The harbour office opens at seven, and the first ferry leaves twenty minutes later. Passengers with bicycles "
    "should board through the lower gate, where a deckhand will give them a numbered tag. In winter the crossing takes "
    "about an hour, although fog can make it much longer. Tickets that were bought for a cancelled sailing stay valid "
    "for the rest of the month, and can also be returned at the window beside the fish market. Dogs travel free, but "
    "must stay on the open deck."
)
CODE = """def total_weight(parcels, limit):
    heavy = [parcel for parcel in parcels if parcel.weight > limit]
    if heavy:
        raise ValueError(f"{len(heavy)} parcels are over the limit of {limit} kg")
    result = 0
    for parcel in parcels:
        result += parcel.weight + parcel.packaging.weight
    return round(result, 2)
"""
# For each: the user's message, and how the reply begins.
TASKS = {
    "quoting a text": (f"{PASSAGE}\n\nRepeat this notice word for word.", "The harbour"),
    "rewriting code": (f"```python\n{CODE}```\n\nRename `result` to `total` in this function.", "```python\ndef"),
    "free prose": ("Write a story about a lighthouse keeper who finds a letter.", "On the"),
}
