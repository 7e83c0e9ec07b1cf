"""What ships: the wheel, and the files of the compose stack, which must agree with each other and with the server."""

import configparser
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest
import yaml

from kvkeep_server.service import CLOSING_SECONDS
from kvkeep_server.settings import Settings
from paths import ROOT

DOCKER = ROOT / "docker"
DOCKERFILE = (ROOT / "Dockerfile").read_text()
SERVICES = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]


def mounted(service, path):
    """The file of this repository that a container finds at `path`."""
    mounts = [volume.split(":")[:2] for volume in SERVICES[service]["volumes"]]
    [found] = [DOCKER / source / Path(path).relative_to(at) for source, at in mounts if Path(path).is_relative_to(at)]
    assert found.exists()
    return found


def test_a_wheel_built_from_the_images_context_has_every_file_of_both_packages(tmp_path):
    context = tmp_path / "context"
    context.mkdir()
    allowed = [ROOT / name for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M)]
    subprocess.run(["cp", "-R", *filter(Path.exists, allowed), context], check=True)
    subprocess.run([sys.executable, "-m", "hatchling", "build", "--target", "wheel"], cwd=context, check=True)
    [wheel] = context.glob("dist/*.whl")
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert "kvkeep_server/playground/index.html" in shipped
    assert shipped == {
        str(path.relative_to(context / top))
        for top in ("model", "server")
        for path in (context / top).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


def test_the_image_and_the_stack_set_only_variables_that_the_server_reads():
    cuda = yaml.safe_load((DOCKER / "compose.cuda.yaml").read_text())["services"]["kvkeep"]
    names = {*re.findall(r"KVKEEP_\w+", DOCKERFILE), *SERVICES["kvkeep"]["environment"], *cuda["environment"]}
    assert names - {f"KVKEEP_{name.upper()}" for name in Settings.model_fields} == {"HF_TOKEN"}


def test_sigterm_ends_a_command_that_is_its_containers_first_process():
    in_container = ["unshare", "--map-root-user", "--pid", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*in_container, "true"]).returncode:
        pytest.skip("this system does not let a user make a PID namespace")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        outer = psutil.Popen([*in_container, sys.executable, "-m", "kvkeep_server", "chat", "--url", url])
        try:
            silent.settimeout(60)
            with silent.accept()[0]:
                os.kill(outer.children()[0].pid, signal.SIGTERM)
                assert outer.wait(60) == 128 + signal.SIGTERM
        finally:
            if outer.is_running():
                outer.kill()


def test_grafana_has_an_admin_only_if_it_is_given_a_password():
    (settings := configparser.ConfigParser()).read(mounted("grafana", "/etc/grafana/grafana.ini"))
    assert settings.getboolean("security", "disable_initial_admin_creation")
    override = SERVICES["grafana"]["environment"]["GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION"]
    assert override == "${GF_SECURITY_ADMIN_PASSWORD:+false}"


def test_the_stack_is_pinned_and_on_loopback_and_lets_the_server_drain():
    for service in SERVICES.values():
        assert "build" in service or re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        assert [port.split(":")[0] for port in service["ports"]] == ["127.0.0.1"]
    needed = Settings.model_fields["drain_seconds"].default + CLOSING_SECONDS
    assert int(SERVICES["kvkeep"]["stop_grace_period"].removesuffix("s")) > needed


def test_grafana_finds_the_dashboard_and_prometheus_and_prometheus_the_server():
    def read(service, path):
        return yaml.safe_load(mounted(service, path).read_text())

    def address(service):
        return f"{service}:{SERVICES[service]['ports'][0].rpartition(':')[2]}"

    prometheus = read("prometheus", "/etc/prometheus/prometheus.yml")
    assert prometheus["scrape_configs"][0]["static_configs"] == [{"targets": [address("kvkeep")]}]
    assert f"KVKEEP_PORT={address('kvkeep').partition(':')[2]} " in DOCKERFILE

    [source] = read("grafana", "/etc/grafana/provisioning/datasources/prometheus.yaml")["datasources"]
    assert source["url"] == f"http://{address('prometheus')}"
    assert source["jsonData"]["timeInterval"] == prometheus["global"]["scrape_interval"]

    [provider] = read("grafana", "/etc/grafana/provisioning/dashboards/kvkeep.yaml")["providers"]
    home = mounted("grafana", SERVICES["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert home.parent == mounted("grafana", provider["options"]["path"])
    assert json.loads(home.read_text())["templating"]["list"][0]["current"]["value"] == source["uid"]
