"""The dashboard, the alerts and the metrics reference, against real servers and a real Prometheus."""

import contextlib
import json
import math
import re
import subprocess
import time
from pathlib import Path

import httpx
import pytest
import yaml

from paths import ROOT
from programs import need
from serving import KVKEEP, free_port, serve, wait_until
from tiny import tiny

pytestmark = pytest.mark.slow

CONFIG = ROOT / "docker/prometheus/prometheus.yml"
ALERTS = yaml.safe_load((CONFIG.parent / "alerts.yml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((ROOT / "docker/grafana/dashboards/kvkeep.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
MANUAL = (ROOT / "docs/monitoring.md").read_text()
VARIABLES = {"$job": "kvkeep", "$instance": ".+", "$policy": ".+", "$__rate_interval": "5m"}


def promtool(*arguments, text=None):
    done = subprocess.run([need("promtool"), *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


class Prometheus(httpx.Client):
    def ask(self, expression, **variables):
        """[(labels, value)], with Grafana's variables filled in."""
        for name, value in (VARIABLES | {f"${name}": value for name, value in variables.items()}).items():
            expression = expression.replace(name, value)
        reply = self.get("/api/v1/query", params={"query": expression}).json()
        assert reply["status"] == "success", (expression, reply)
        return [(series["metric"], float(series["value"][1])) for series in reply["data"]["result"]]

    def panel(self, title, target=0, **variables):
        [panel] = [panel for panel in PANELS if panel["title"] == title]
        return self.ask(panel["targets"][target]["expr"], **variables)

    def wait_for_scrapes(self, replicas):
        """Until each replica has had a scrape that began after this call."""
        since = time.time()

        def scraped():
            with contextlib.suppress(httpx.TransportError, json.JSONDecodeError):
                return len(self.ask(f"timestamp(up) > {since} and up == 1")) == replicas

        wait_until(scraped)


@contextlib.contextmanager
def prometheus(folder, servers):
    """The shipped configuration, with these targets and a quicker pace."""
    config = yaml.safe_load(CONFIG.read_text())
    config["global"]["scrape_interval"] = "500ms"
    config["rule_files"] = [str(CONFIG.parent / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [
        {"targets": [each.url.removeprefix("http://") for each in servers]}
    ]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with (
        subprocess.Popen([need("prometheus"), *flags, "--log.level=warn"], cwd=folder) as process,
        Prometheus(base_url=f"http://{address}", trust_env=False) as client,
    ):
        try:
            client.wait_for_scrapes(len(servers))
            yield client
        finally:
            process.kill()


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """Two replicas on one store, each of which has been under `kvkeep load` and then holds one session."""
    folder = tmp_path_factory.mktemp("monitoring")
    settings = {"store": str(folder / "sessions.db"), "audit": 1, "store_size": "1GiB"}
    with (
        serve(tiny(), **settings) as one,
        serve(tiny(), **settings) as two,
        prometheus(folder, [one, two]) as client,
    ):
        flags = ["--duration=1", "--concurrency=2", "--policy=sink:window=20", "--policy=h2o:budget=24"]
        loads = [subprocess.Popen([KVKEEP, "load", "--url", server.url, *flags]) for server in (one, two)]
        assert [load.wait() for load in loads] == [0, 0]
        one.generate("x" * 50, session_id="one", policy="sink:first=4,window=20")
        two.generate("x" * 50, session_id="two", policy="sink:first=4,window=10")
        wait_until(lambda: all(server.metric("eviction_cost_nats_count") for server in (one, two)))
        wait_until(lambda: all(server.metric("stored_sessions") == 2 for server in (one, two)))
        client.wait_for_scrapes(2)
        client.servers = one, two
        yield client


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_every_query_of_every_panel_returns_data(watched, panel):
    replica = watched.servers[0].url.removeprefix("http://")
    for target in panel["targets"]:
        for variables in ({}, {"instance": replica, "policy": "sink"}):
            series = watched.ask(target["expr"], **variables)
            assert series and all(math.isfinite(value) for _, value in series), target["expr"]
            for labels, _ in series:
                assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= set(labels)
                assert labels.get("policy", "sink") in ("sink", "h2o"), "a policy that nobody uses clutters the legend"
        assert not watched.ask(target["expr"], instance="elsewhere"), "the query ignores the choice of replica"


def test_the_panels_add_replicas_up_but_count_a_shared_store_once(watched):
    def values(*arguments, **variables):
        return [value for _, value in watched.panel(*arguments, **variables)]

    assert values("Replicas up") == [2]
    assert values("Entries kept", policy="sink") == [24 + 14]
    assert values("Entries per session", policy="sink") == [19]
    assert values("Sessions in memory and stored", 0, policy="sink") == [2]
    assert values("Sessions that evict", policy="sink") == [1]
    assert values("Sessions in memory and stored", 1) == [2]
    assert values("Cache bytes against capacity", 2) == [2 * watched.servers[0].metric("cache_capacity_bytes")]
    assert len(values("Tokens generated, by replica")) == 2


def test_the_variables_and_the_alerts_use_series_that_exist(watched):
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            assert {label in labels for labels, _ in watched.ask(selector)} == {True}
    for alert in ALERTS:
        selectors = re.findall(r"\b(?:kvkeep_\w+|up)(?:{.*?})?", alert["expr"])
        assert selectors and all(map(watched.ask, selectors)), alert["alert"]


def test_promtool_passes_the_metrics(watched):
    promtool("check", "metrics", text=watched.servers[0].get("/metrics").text)


def test_promtool_passes_the_configuration_and_the_rules():
    cases = Path(__file__).with_name("alerts_test.yml")
    promtool("check", "config", CONFIG)
    promtool("test", "rules", cases)
    checks = [check for case in yaml.safe_load(cases.read_text())["tests"] for check in case["alert_rule_test"]]
    assert {check["alertname"] for check in checks if check.get("exp_alerts")} == {alert["alert"] for alert in ALERTS}


def test_every_panel_has_a_description_a_unit_and_a_place_of_its_own():
    for panel in PANELS:
        assert panel["description"]
        assert panel["fieldConfig"]["defaults"].get("unit") or panel["options"]["yAxis"]["unit"]
    cells = [
        (place["x"] + right, place["y"] + down)
        for place in (panel["gridPos"] for panel in DASHBOARD["panels"])
        for right in range(place["w"])
        for down in range(place["h"])
    ]
    assert len(set(cells)) == len(cells)
    assert len({panel["id"] for panel in DASHBOARD["panels"]}) == len(DASHBOARD["panels"])


def test_the_manual_lists_the_real_metrics_and_alerts():
    with serve(tiny()) as server:
        text = server.get("/metrics").text
    real = {
        (name, kind, *re.findall(rf"^{name}(?:_count)?{{(\w+)=", text, re.M)[:1])
        for name, kind in re.findall(r"^# TYPE (kvkeep_\w+) (\w+)", text, re.M)
    }
    rows = re.findall(r"^\| `(kvkeep_\w+)` \| (\w+) \| (?:`(\w+)` )?\|", MANUAL, re.M)
    assert {tuple(filter(None, row)) for row in rows} == real
    assert re.findall(r"^\| `(Kvkeep\w+)`", MANUAL, re.M) == [alert["alert"] for alert in ALERTS]
