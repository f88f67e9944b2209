"""The image, built by buildah, and the compose files' services run from it.

UNSKEW_TEST_BASE names a base image, such as python:3.11-slim-bookworm, in place of the stand-in.
"""

import json
import os
import select
import shutil
import socket
import subprocess

import pytest
from support.compose_stack import config
from support.dockerfile import REPO, copy, steps_of
from support.image import Image, ImageStack
from support.standing_stack import PRIVATE, enrol_three_sites, hand_over, run_job
from support.wheels import run, wheels


def slow(test):
    return pytest.mark.slow(pytest.mark.timeout(3600)(test))


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    image = Image(tmp_path_factory.mktemp("image"))
    try:
        image.build(os.environ.get("UNSKEW_TEST_BASE") or image.stand_in_base(), wheels(tmp_path_factory))
        yield image
    finally:
        shutil.rmtree(image.folder)


@pytest.fixture
def stack(image, tmp_path):
    stack = ImageStack(tmp_path / "docker", image)
    yield stack
    stack.down()


@pytest.mark.parametrize(
    ("variant", "asked"),
    [
        ("cpu", "install torch torchvision --index-url cpu-index"),
        ("cuda", "install torch torchvision"),
        ("gpu", ""),
    ],
)
def test_the_variant_chooses_the_build_of_torch(variant, asked):
    step = next(rest for word, rest in steps_of("dependencies") if "pip install" in rest)
    env = {"VARIANT": variant, "TORCH_INDEX": "cpu-index"}
    done = subprocess.run(
        f'pip() {{ echo "$@"; }}; {step}', shell=True, env=env, capture_output=True, text=True
    )
    assert (done.stdout.strip(), done.returncode) == (asked, 0 if asked else 2)


@slow
def test_the_image_is_unprivileged_and_needs_no_compiler(image):
    assert run(*image.command("id", "-u")).strip() == "1000"
    assert run(*image.command("sh", "-c", "find /opt -writable ! -type l; command -v cc gcc; true")) == ""
    asked = "from torch._native.common_utils import check_native_jit_disabled as off; print(off())"
    assert run(*image.command("python", "-c", asked)).strip() == "True"


@slow
def test_a_standing_server_and_three_enrolled_sites_finish_jobs_as_an_unprivileged_user(stack, tmp_path):
    project, sites = tmp_path / "project", {}
    own = {"UNSKEW_SERVER": "localhost:8443", "UNSKEW_DATA": "our data.npz"}
    for name, home in enrol_three_sites(project).items():
        for folder in ("results", "policy"):
            (home / folder).mkdir()
        (home / "policy" / "policy.toml").write_text("masked = true\n")
        sites[name] = config(home, "docker-compose.standing-site.yml", **own)["services"]["site"]
    (project / "results").mkdir()
    server = config(project, "docker-compose.standing-server.yml")["services"]["server"]
    hand_over(project)
    for name, service in {"server": server, **sites}.items():
        stack.start(name, service)
    stack.wait_until_healthy("server", server)

    main = run_job(stack, project, sites, "/results")
    run_job(stack, project, sites, "/results", PRIVATE)

    result = json.loads((project / "results" / main / "result.json").read_text())
    assert result["privacy"]["masked"] and result["accuracy"] > 0.9
    models = [
        home / "results" / main / "model.safetensors" for home in (project, *(project / n for n in sites))
    ]
    assert len({model.read_bytes() for model in models}) == 1
    assert {model.stat().st_uid for model in models} == {1000}
    assert all((project / name / "policy" / "spent.json").is_file() for name in sites)
    capabilities = stack.execute(server, "grep", "CapEff", "/proc/self/status").stdout
    assert int(capabilities.split()[1], 16) == 0


@slow
def test_compose_up_finishes_a_job_behind_a_proxy(stack, tmp_path):
    copy(REPO / "examples", tmp_path / "project" / "examples")
    three = "simulation.sites=3 simulation.classes_per_site=4"
    services = config(tmp_path / "project", "docker-compose.yml", UNSKEW_SET=three)["services"]
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for service in services.values():  # as Docker does, from ~/.docker/config.json
            address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
            service["environment"] |= {"HTTPS_PROXY": address, "https_proxy": address}
        assert set(stack.up(services).values()) == {0}
        assert select.select([proxy], [], [], 0)[0] == []
    result = tmp_path / "project" / "results" / "run" / "result.json"
    assert json.loads(result.read_text())["accuracy"] > 0.9
    assert result.stat().st_uid == 1000
