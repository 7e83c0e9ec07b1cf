"""Makes a tiny model write a given text, as far as its grammar lets it, by raising one logit in each step."""

import contextlib
from unittest import mock

from kvkeep.engine.writer import Writer


@contextlib.contextmanager
def writing(model, *texts):
    """The next replies want to be these texts, in turn, and then to end."""
    scripts, real = iter(texts), Writer.write

    def write(self, logits):
        if not hasattr(self, "script"):
            self.script = iter(model.tokenizer.encode(next(scripts)))
        logits = logits.copy()
        logits[next(self.script, max(model.end_tokens))] = 1000
        return real(self, logits)

    with mock.patch.object(Writer, "write", write):
        yield


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": parameters}}


WEATHER = tool("weather", city={"enum": ["Oslo", "Lima"]}, days={"type": "integer", "minimum": 1, "maximum": 9})
CLOCK = tool("clock")
NOTE = tool("note", text={"type": "string", "maxLength": 40})
