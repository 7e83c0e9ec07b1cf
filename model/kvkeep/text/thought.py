"""Follows whether a model is thinking or answering."""

from typing import Literal, NamedTuple

# possible: the reply may begin with a thought. open: it is within one. off: what follows is the answer.
ThoughtState = Literal["off", "possible", "open"]


class Thought(NamedTuple):
    """The marks around a model's reasoning, and where a reply stands with regard to them."""

    opening: str
    closing: str
    state: ThoughtState = "possible"
    pending: str = ""  # the newest text, which may be the start of the next mark

    def after(self, text: str) -> "Thought":
        """The state after this further text of the reply."""
        state, text = self.state, self.pending + text
        if state == "possible":
            text = text.lstrip()
            if not self.opening.startswith(text) or text == self.opening:
                state = "open" if text.startswith(self.opening) else "off"
        if state == "open" and self.closing in text:
            state = "off"
        return self._replace(state=state, pending="" if state == "off" else text[-len(self.closing) :])

    def after_header(self, header: str) -> "Thought":
        """The state after a template's generation prompt, which may open a thought, or open and close one."""
        state: ThoughtState = "off" if self.closing in header else "open" if self.opening in header else "possible"
        return self._replace(state=state)
