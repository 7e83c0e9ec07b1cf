"""Follows whether a model is thinking or answering."""

from typing import Literal, NamedTuple

# possible: the reply may begin with a thought. open: it is within one. off: what follows is the answer.
ThoughtState = Literal["off", "possible", "open"]
LONGEST_HEADER = 256  # characters, of a message in a channel


class Thought(NamedTuple):
    """The marks around a model's reasoning, and where a reply stands with regard to them."""

    opening: str
    closing: str
    state: ThoughtState = "possible"
    pending: str = ""  # the newest text, which may be the start of the next mark
    may_recur: bool = False  # another thought may begin within the answer
    # Only for a reply that is a series of messages in channels: the header of the one that is the answer. The state is
    # "possible" in all that is neither a thought nor the answer.
    answer: str = ""

    def after(self, text: str) -> "Thought":
        """The state after this further text of the reply."""
        if self.answer:
            return self._after_messages(self.pending + text)
        state, text = self.state, self.pending + text
        if state == "possible":
            text = text.lstrip()
            if not self.opening.startswith(text) or text == self.opening:
                state = "open" if text.startswith(self.opening) else "off"
        if state == "open" and self.closing in text:
            state = "off"
        pending = {"possible": text, "open": text[-len(self.closing) :], "off": ""}
        return self._replace(state=state, pending=pending[state])

    def _after_messages(self, text: str) -> "Thought":
        state = self.state
        for index, message in enumerate(messages := text.split(self.closing)):
            if state != "off" and (index or state == "possible"):
                state = "open" if self.opening in message else "off" if self.answer in message else "possible"
        return self._replace(state=state, pending="" if state == "off" else messages[-1][-LONGEST_HEADER:])

    def after_header(self, header: str) -> "Thought":
        """The state after a template's generation prompt, which may open a thought, or open and close one."""
        if self.answer:
            return self.after(header)
        state: ThoughtState = "off" if self.closing in header else "open" if self.opening in header else "possible"
        return self._replace(state=state)
