"""The grammar for Harmony, the format of gpt-oss. `channels.py` describes that format, and parses it."""

from kvkeep.chat.replies.grammar import GrammarWriter
from kvkeep.chat.schemas.lark import lacking, quoted

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"


class ChannelGrammarWriter(GrammarWriter):
    """Writes the grammar of a reply that is any number of thoughts, and then an answer or a call."""

    def _start(self) -> list[str]:
        literal, has_format = self._tags.literal, self._form.rules.answer is not None
        answer = "answer" if has_format and self._may_answer else "text"
        text = self._tags.text("TEXT", [START, CHANNEL, CONSTRAIN, MESSAGE, END])
        lines = [f"text: {text}", f"TEXT: {lacking(quoted(END))}"]
        if self._form.thinking == "off":  # the request has started the answer
            return [f"start: {answer}", *lines]
        # An announcement is part of the content, which must fit the answer's format if there is one.
        channels = ["analysis", "commentary"] if self._may_call and not has_format else ["analysis"]
        headers = " | ".join(literal(CHANNEL + channel + MESSAGE) for channel in channels)
        finals = " | ".join(literal(f"{CHANNEL}final{kind}{MESSAGE}") for kind in ("", " json", f" {CONSTRAIN}json"))
        bodies = [f"({finals}) {answer}"] * self._may_answer + ["opening calls"] * self._may_call
        begun = "rest " if self._form.thinking == "open" else ""
        lines.append(f"rest: text {literal(f'{END}{START}assistant')}")
        return [f"start: {begun}(({headers}) rest)* ({' | '.join(bodies)})", *lines]
