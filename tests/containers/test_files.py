"""What docker-compose and actionlint make of our files."""

import subprocess

import pytest
from support.compose_stack import config, program
from support.dockerfile import REPO, image_defaults

SITE = {"UNSKEW_SERVER": "fl.example.org:8443", "UNSKEW_DATA": "our patients.csv"}


def services(*files, **variables):
    return config(REPO, *files, **variables)["services"]


def test_no_two_parties_share_a_mount():
    stack = services("docker-compose.yml")
    parties = [service for name, service in stack.items() if name not in ("folders", "prepare")]
    sources = [mount["source"] for party in parties for mount in party["volumes"]]
    assert len(parties) == 11
    assert sorted(sources) == sorted(
        [*(stack.keys() - {"folders", "prepare"}), str(REPO / "results" / "run")]
    )


def test_only_the_step_that_hands_over_folders_is_root_and_only_a_server_machine_opens_a_port():
    stack = services("docker-compose.yml")
    folders = stack.pop("folders")
    (server,), (site,) = (services(f"docker-compose.{m}.yml", **SITE).values() for m in ("server", "site"))
    assert (folders["user"], folders["network_mode"]) == ("0:0", "none")
    assert {service["user"] for service in (*stack.values(), server, site)} == {image_defaults()["user"]}
    assert not image_defaults()["user"].startswith(("0", "root"))
    assert [service for service in (*stack.values(), server, site) if "ports" in service] == [server]


@pytest.mark.parametrize(
    "files",
    [("docker-compose.yml", "docker-compose.gpu.yml"), ("docker-compose.site.yml", "docker/site-gpu.yml")],
)
def test_a_gpu_override_builds_the_cuda_image_and_reaches_every_party(files):
    stack = services(*files, **SITE)
    assert stack.keys() == services(files[0], **SITE).keys()
    assert {service["image"] for service in stack.values()} == {"unskew:cuda"}
    assert [s["build"]["args"] for s in stack.values() if "build" in s] == [{"VARIANT": "cuda"}]
    for name in stack.keys() - {"folders", "prepare"}:
        assert stack[name]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


def test_a_site_machine_asks_for_the_address_of_the_server():
    with pytest.raises(ValueError, match=r"UNSKEW_SERVER.*HOST:PORT"):
        services("docker-compose.site.yml", UNSKEW_DATA="x.csv")


def test_the_workflow_passes_actionlint():
    workflows = sorted((REPO / ".github" / "workflows").glob("*.yml"))
    assert workflows
    subprocess.run([program("actionlint"), *workflows], check=True)
