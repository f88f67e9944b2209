"""docker/Dockerfile built by buildah, which needs no engine, and compose services run from that image."""

import json
import os
import shutil

import pytest
from support.compose_stack import Stack, can_isolate, program
from support.dockerfile import REPO, copy, copy_build_context
from support.wheels import run

# The build's pip takes everything from /shelf, whichever index the Dockerfile names.
PIP = "[global]\nno-index = true\nfind-links = /shelf\ncompile = false\n"


class Image:
    def __init__(self, folder):
        if not can_isolate():
            pytest.skip("needs root")
        storage = ["--root", folder / "storage", "--runroot", folder / "run", "--storage-driver", "vfs"]
        self.folder, self.buildah = folder, [program("buildah"), *storage]

    def stand_in_base(self):
        """Debian bookworm with its own Python 3.11, in place of python:3.11-slim-bookworm."""
        root = self.folder / "base"
        run(program("debootstrap"), "--variant=minbase", "--include=python3,python3-venv", "bookworm", root)
        shutil.rmtree(root / "var" / "cache" / "apt")
        container = run(*self.buildah, "from", "scratch").strip()
        run(*self.buildah, "add", container, root, "/")
        run(*self.buildah, "config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
        run(*self.buildah, "commit", "--rm", "--format", "docker", container, "stand-in")
        shutil.rmtree(root)
        return "localhost/stand-in"

    def build(self, base, wheels):
        """From a checkout that only its owner can read."""
        context = self.folder / "context"
        copy_build_context(context)
        for name in (".dockerignore", "docker/Dockerfile"):
            copy(REPO / name, context / name)
        run("chmod", "-R", "go=", context)
        (self.folder / "pip.conf").write_text(PIP)
        run(
            *(*self.buildah, "build", "--isolation", "chroot", "--format", "docker", "--tag", "unskew:cpu"),
            *("--volume", f"{wheels}:/shelf:ro", "--volume", f"{self.folder / 'pip.conf'}:/etc/pip.conf:ro"),
            *("--build-arg", f"BASE={base}", "--file", context / "docker" / "Dockerfile", context),
        )
        self.container = run(*self.buildah, "from", "--pull-never", "localhost/unskew:cpu").strip()
        self.config = json.loads(run(*self.buildah, "inspect", "--type", "image", "unskew:cpu"))["Docker"][
            "config"
        ]

    def command(self, *words, flags=()):
        """The image holds no bytecode here, so its processes share what they compile."""
        flags = ["--isolation", "chroot", "--env", "PYTHONPYCACHEPREFIX=/tmp/bytecode", *flags]
        return [*self.buildah, "run", *flags, self.container, "--", *words]


class ImageStack(Stack):
    """Each service has the image's files, its own mounts, user and capabilities, and this host's network."""

    def __init__(self, folder, image):
        super().__init__(folder)
        self.built = image
        self.image = {
            "entrypoint": image.config["Entrypoint"],
            "healthcheck": image.config["Healthcheck"]["Test"][1:],
        }

    def _launch(self, service, words):
        flags = [f"--user={service['user']}", *(f"--cap-drop={name}" for name in self._dropped(service))]
        flags += [f"--workingdir={service['working_dir']}"] if "working_dir" in service else []
        flags += [f"--env={key}={value}" for key, value in self._environment(service).items()]
        for target, (source, read_only) in self._mounts(service).items():
            flags.append(f"--volume={source}:{target}:{'ro' if read_only else 'rw'}")
        # buildah would hand on this machine's proxy.
        env = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
        command = self.built.command(*map(self._on_loopback, words), flags=flags)
        return {"args": ["unshare", "--pid", "--kill-child", "--mount-proc", *command], "env": env}

    def down(self):
        """buildah passes no signal on, so each service ends with its namespace of processes."""
        for process in self.processes.values():
            process.kill()
        super().down()

    @staticmethod
    def _dropped(service):
        """buildah cannot drop all capabilities and then add some."""
        return [] if service.get("cap_add") else service["cap_drop"]
