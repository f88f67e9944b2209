"""Run by 0.1.0: print its keys, their defaults and the words that they take, as in job/release.json."""

import json
from typing import Literal, get_args, get_origin

from unskew.job.job import SECTIONS, Job
from unskew.models.spec import _FAMILIES, BUILT_IN
from unskew.simulation.attacks import ATTACKS
from unskew.strategies.method import SLOTS
from unskew.strategies.presets import PRESETS


def literals(kind):
    inner = get_args(kind)
    return inner if get_origin(kind) is Literal else [word for each in inner for word in literals(each)]


slots = {f"method.{name}": slot for name, slot in SLOTS.items()} | {"simulation.attack": ATTACKS}
parts = {f"{home}.{name}": part for home, slot in slots.items() for name, part in slot.members.items()}
defaults, words = {}, {"method.name": list(PRESETS)}
for home, kind in ({"": Job} | SECTIONS | parts).items():
    plain = kind.model_validate({}).model_dump(mode="json")
    defaults[home] = {k: None if k in (*SECTIONS, *SLOTS, "attack") else value for k, value in plain.items()}
    for key, field in kind.model_fields.items():
        if key != "name" and (found := literals(field.annotation)):
            words[f"{home}.{key}"] = found
words["model.name"] = [*BUILT_IN, *(f"{family}*" for family in _FAMILIES), "*:*"]
print(json.dumps({"defaults": defaults, "words": words}))
