"""Drives a stock Firefox over WebDriver BiDi. Playwright's own driver needs a build of Firefox that is patched."""

import contextlib
import json
import subprocess
import tempfile
from pathlib import Path

from websockets.sync.client import connect

from programs import need
from serving import wait_until

# Without name lookups it can reach only addresses that a test gives it.
PREFERENCES = 'user_pref("network.dns.disabled", true);'
ENTER = "\ue007"  # WebDriver's code for the key


class Tab:
    def __init__(self, connection):
        self._connection, self.errors = connection, []
        self._call("session.new", capabilities={})
        self._call("session.subscribe", events=["log.entryAdded"])
        self._context = self._call("browsingContext.create", type="tab")["context"]

    def _call(self, method, **parameters):
        self._connection.send(json.dumps({"id": 1, "method": method, "params": parameters}))
        while (message := json.loads(self._connection.recv(120)))["type"] == "event":
            if message["params"]["level"] == "error":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    def open(self, url):
        self._call("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def resize(self, width, height):
        self._call("browsingContext.setViewport", context=self._context, viewport={"width": width, "height": height})

    def evaluate(self, expression):
        """Its value at the next frame. `all(selector)` gives an array of elements."""
        script = f"""new Promise(requestAnimationFrame).then(() => {{
            const all = (selector) => [...document.querySelectorAll(selector)];
            return JSON.stringify(({expression}) ?? null);
        }})"""
        reply = self._call("script.evaluate", expression=script, target={"context": self._context}, awaitPromise=True)
        assert reply["type"] == "success", reply
        return json.loads(reply["result"]["value"])

    def wait_for(self, selector):
        wait_until(lambda: self.evaluate(f"all({selector!r}).length"))

    def texts(self, selector):
        return self.evaluate(f"all({selector!r}).map((each) => each.innerText)")

    def is_in_view(self, selector):
        """Whether nothing clips or covers the top and the bottom of the first such element."""
        return self.evaluate(f"""all({selector!r}).slice(0, 1).some((each) => {{
            const {{ x, width, top, bottom }} = each.getBoundingClientRect();
            return [top + 2, bottom - 2].every((y) => each.contains(document.elementFromPoint(x + width / 2, y)));
        }})""")

    def click(self, selector):
        box = self.evaluate(f"all({selector!r})[0].getBoundingClientRect()")
        move = {"type": "pointerMove", "x": int(box["x"] + box["width"] / 2), "y": int(box["y"] + box["height"] / 2)}
        self._act("pointer", [move, {"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}])

    def type(self, text):
        self._act("key", [{"type": kind, "value": key} for key in text for kind in ("keyDown", "keyUp")])

    def _act(self, device, actions):
        source = {"type": device, "id": device, "actions": actions}
        self._call("input.performActions", context=self._context, actions=[source])


@contextlib.contextmanager
def firefox_tab():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        Path(profile, "user.js").write_text(PREFERENCES)
        command = [need("firefox-esr"), "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port=0"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            try:
                announced = Path(profile, "WebDriverBiDiServer.json")
                port = json.loads(wait_until(lambda: announced.exists() and announced.read_text()))["ws_port"]
                with connect(f"ws://127.0.0.1:{port}/session", proxy=None, max_size=None) as connection:
                    yield Tab(connection)
            finally:
                process.terminate()
