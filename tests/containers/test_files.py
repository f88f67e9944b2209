"""What docker-compose and actionlint make of our files."""

import re
import subprocess
from pathlib import Path

import pytest
from support.compose_stack import config, program
from support.dockerfile import REPO, image_defaults

SITE = {"UNSKEW_SERVER": "fl.example.org:8443", "UNSKEW_DATA": "our patients.csv"}
STEPS = {"folders", "prepare", "results"}
MACHINES = ("server", "site", "standing-server", "standing-site")
FILES = ("docker-compose.yml", *(f"docker-compose.{name}.yml" for name in MACHINES))


def services(*files, **variables):
    return config(REPO, *files, **variables)["services"]


def machine(name):
    (service,) = services(f"docker-compose.{name}.yml", **SITE).values()
    return service


def test_no_two_parties_share_a_mount():
    stack = services("docker-compose.yml")
    parties = [service for name, service in stack.items() if name not in STEPS]
    sources = [mount["source"] for party in parties for mount in party["volumes"]]
    assert len(parties) == 11
    assert sorted(sources) == sorted([*(stack.keys() - STEPS), str(REPO / "results" / "run")])


def test_only_the_steps_that_hand_over_folders_are_root_and_only_a_server_machine_opens_a_port():
    stack = services("docker-compose.yml")
    steps = [stack.pop(name) for name in ("folders", "results")]
    stack |= {f"{name}'s machine": machine(name) for name in MACHINES}
    assert {(step["user"], step["network_mode"]) for step in steps} == {("0:0", "none")}
    assert {service["user"] for service in stack.values()} == {image_defaults()["user"]}
    assert not image_defaults()["user"].startswith(("0", "root"))
    assert [name for name in stack if "ports" in stack[name]] == [
        "server's machine",
        "standing-server's machine",
    ]
    assert all(service["cap_drop"] == ["ALL"] for service in stack.values())


@pytest.mark.parametrize("file", FILES)
def test_the_build_gets_the_proxy_and_happens_once_and_a_bare_name_is_a_folder(file):
    names = ("FOLDER", "KIT", "RESULTS", "POLICY")
    given = {f"UNSKEW_{name}": name.lower() for name in names} | {"HTTPS_PROXY": "http://proxy:3128"}
    stack = services(file, **SITE, **given)
    (build,) = (service["build"] for service in stack.values() if "build" in service)
    assert (build["context"], build["args"]["HTTPS_PROXY"]) == (str(REPO), "http://proxy:3128")
    assert {service["pull_policy"] for service in stack.values()} == {"never"}
    binds = {m["source"] for service in stack.values() for m in service["volumes"] if m["type"] == "bind"}
    text = (REPO / file).read_text()
    assert binds >= {str(REPO / name.lower()) for name in names if f"UNSKEW_{name}" in text}


@pytest.mark.parametrize("name", MACHINES)
def test_only_a_standing_party_has_a_restart_policy_and_each_is_supervised(name):
    service = machine(name)
    assert service.get("restart") == ("unless-stopped" if "--stay" in service["command"] else None)
    assert image_defaults()["files"][service["entrypoint"][-1]] == "docker/supervise.py"


def test_a_standing_server_works_in_a_folder_that_it_need_not_be_given_and_keeps_its_downloads():
    server = machine("standing-server")
    (mount,) = (mount for mount in server["volumes"] if mount["target"] == server["working_dir"])
    assert mount["read_only"] and Path(mount["source"]).is_dir()
    for service in server, machine("standing-site"):
        assert service["environment"]["HF_HOME"].startswith("/results/")
    assert "HTTPS_PROXY" in machine("standing-site")["environment"]


def test_the_example_env_has_every_variable_and_its_values_are_accepted(tmp_path):
    example = (REPO / ".env.example").read_text()
    used = "".join((REPO / file).read_text() for file in (*FILES, "docker/party.yml"))
    assert set(re.findall(r"^#(UNSKEW_\w+)=", example, re.M)) == set(re.findall(r"\$\{(UNSKEW_\w+)", used))
    (tmp_path / ".env").write_text(re.sub(r"^#(\w+=)", r"\1", example, flags=re.M))
    command = config(tmp_path, "docker-compose.standing-site.yml")["services"]["site"]["command"]
    assert {"fl.example.org:8443", "/node/data/patients.csv"} < set(command)
    assert command[-2:] == ["--min-sites", "4"]


@pytest.mark.parametrize(
    "files",
    [
        ("docker-compose.yml", "docker-compose.gpu.yml"),
        ("docker-compose.site.yml", "docker/site-gpu.yml"),
        ("docker-compose.standing-site.yml", "docker/site-gpu.yml"),
    ],
)
def test_a_gpu_override_builds_the_cuda_image_and_reaches_every_party(files):
    stack = services(*files, **SITE)
    assert stack.keys() == services(files[0], **SITE).keys()
    assert {service["image"] for service in stack.values()} == {"unskew:cuda"}
    assert [s["build"]["args"]["VARIANT"] for s in stack.values() if "build" in s] == ["cuda"]
    for name in stack.keys() - STEPS:
        assert stack[name]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
        assert stack[name]["environment"]["UNSKEW_DEVICE"] == "cuda"


def test_a_site_machine_asks_for_the_address_of_the_server():
    with pytest.raises(ValueError, match=r"UNSKEW_SERVER.*HOST:PORT"):
        services("docker-compose.site.yml", UNSKEW_DATA="x.csv")


def test_the_workflow_passes_actionlint():
    workflows = sorted((REPO / ".github" / "workflows").glob("*.yml"))
    assert workflows
    subprocess.run([program("actionlint"), *workflows], check=True)
