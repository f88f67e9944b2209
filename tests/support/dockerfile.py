"""docker/Dockerfile and .dockerignore, read the way a builder reads the parts of them that we use."""

import json
import shlex
import shutil
from pathlib import Path

REPO = Path(__file__).parents[2]


def stages():
    """{stage: (the stage or image it starts from, [(instruction, its arguments)])}, in order."""
    lines = (REPO / "docker" / "Dockerfile").read_text().replace("\\\n", " ").splitlines()
    found, steps = {}, []
    for line in filter(lambda line: line.strip() and not line.startswith("#"), lines):
        word, rest = line.split(maxsplit=1)
        if word == "FROM":
            parent, _, name = rest.split()
            steps = []
            found[name] = (parent, steps)
        else:
            steps.append((word, rest))
    return found


def steps_of(stage):
    """A stage's instructions, those that it inherits first."""
    parent, steps = stages().get(stage, (None, []))
    return [*steps_of(parent), *steps] if parent else []


def image_defaults():
    """What a container gets from the final image when its service does not say otherwise."""
    steps = steps_of("runtime")
    last = dict(steps)
    pairs = [pair for word, rest in steps if word == "ENV" for pair in shlex.split(rest)]
    return {
        "user": last["USER"],
        "working_dir": last["WORKDIR"],
        "entrypoint": json.loads(last["ENTRYPOINT"]),
        "healthcheck": json.loads(last["HEALTHCHECK"].partition(" CMD ")[2]),
        "environment": dict(pair.split("=", 1) for pair in pairs),
        "files": dict(rest.split()[::-1] for word, rest in steps if word == "COPY" and "--from" not in rest),
    }


def copy_build_context(to):
    """Only what .dockerignore lets through."""
    rules = [rule for rule in (REPO / ".dockerignore").read_text().splitlines() if not rule.startswith("#")]
    assert rules[0] == "*"
    for name in (rule[1:] for rule in rules if rule.startswith("!")):
        copy(REPO / name, to / name)


def copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        skipped = shutil.ignore_patterns("__pycache__")
        shutil.copytree(source, target, symlinks=True, ignore=skipped, dirs_exist_ok=True)
    else:
        shutil.copy(source, target)
