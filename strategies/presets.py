"""The named methods. Each is a few parts, written as a job file would write them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Preset:
    helps: str
    parts: dict[str, Any] = field(default_factory=dict)
    train: dict[str, Any] = field(default_factory=dict)


HEAVY_BALL = {"name": "momentum", "nesterov": False}
MUON = {"name": "muon", "lr": 1.0}  # the rate is `train.lr`
_ADAPTIVE = {"name": "shared-momentum", "adaptive": True}

PRESETS = {
    "auto": Preset("Any case: picks parts and settings from the census, and says why."),
    "summed": Preset("Any skew, in about a hundred masked rounds.", {"loop": "summed", "optimizer": MUON}),
    "minibatch": Preset(
        "Any skew, by pooled training's own small steps.",
        {"loop": "minibatch", "optimizer": HEAVY_BALL},
    ),
    "fedavg": Preset("The baseline; few rounds, and fine when sites are alike.", {"weighting": "size"}),
    "fedavgm": Preset("Label skew with few sites a round.", {"weighting": "size", "optimizer": "momentum"}),
    "fedadam": Preset("Many rounds with noisy cohorts.", {"weighting": "size", "optimizer": "adam"}),
    "fedyogi": Preset("As fedadam, and steadier.", {"weighting": "size", "optimizer": "yogi"}),
    "fedprox": Preset("Drift over many local epochs.", {"weighting": "size", "corrections": "proximal"}),
    "scaffold": Preset("Drift, when sites take part often.", {"corrections": "controls"}),
    "fednova": Preset("Sites of very unequal size.", {"weighting": "size", "corrections": "normalised"}),
    "fedexp": Preset("Updates that mostly cancel out.", {"optimizer": "extrapolation"}),
    "fedlc": Preset("Classes that are rare at a site.", {"weighting": "size", "objective": "calibrated"}),
    "fedrs": Preset("Classes that are missing at a site.", {"weighting": "size", "objective": "restricted"}),
    "fedcm": Preset(
        "Drift, with many sites and few a round.", {"corrections": "shared-momentum"}, {"lr": 0.1}
    ),
    "fedwcm": Preset(
        "Classes that are rare in the whole federation.",
        {"weighting": "rarity", "corrections": _ADAPTIVE},
        {"lr": 0.1},
    ),
    "fedwcm-x": Preset(
        "As fedwcm, with sites of unequal size.",
        {"weighting": {"name": "rarity", "sizes": True}, "corrections": _ADAPTIVE},
        {"lr": 0.1},
    ),
    "fedbss": Preset("Wrong labels.", {"weighting": "size", "curriculum": "easy-first"}, {"epochs": 5}),
    "feddyn": Preset("Drift, with few rounds to spare.", {"corrections": "dynamic"}, {"lr": 0.1}),
    "inco": Preset("Drift in the deep layers of a ResNet.", {"corrections": "cross-layer"}),
    "fedcda": Preset(
        "Models that swing from round to round.", {"weighting": "size", "corrections": "cross-round"}
    ),
    "balancefl": Preset(
        "Classes that are rare or missing, when each site holds several.",
        {"weighting": "size", "objective": "inherited", "curriculum": "balanced-sampler"},
    ),
    "fedgrab": Preset(
        "A long tail of classes, with no need of its counts.",
        {"weighting": "size", "objective": "gradient-balancer"},
    ),
    "fedtan": Preset(
        "BatchNorm under skew, with few local steps.", {"weighting": "size", "corrections": "shared-norm"}
    ),
    "heavy-ball": Preset("Lying sites, when the honest ones are alike.", {"loop": "gradient"}),
    "wola": Preset(
        "Lying sites under label skew, when most sites hold most classes.",
        {"loop": "gradient", "objective": "aligned"},
    ),
    "sfl": Preset("Mild skew, when sites can take turns.", {"loop": "relay"}),
    "stratify": Preset(
        "Extreme label skew, on fast links; can rebalance classes.",
        {"loop": "stratified", "optimizer": HEAVY_BALL},
    ),
    "stratify-relay": Preset(
        "As stratify, one sample at a time; for small data.", {"loop": "stratified-relay"}
    ),
    "strata": Preset("Lying sites, when sites lack classes.", {"loop": "strata"}),
    "pooled": Preset("Reference: all the data in one place.", {"loop": "pooled", "optimizer": HEAVY_BALL}),
    "alone": Preset("Reference: no federation at all.", {"loop": "alone", "optimizer": HEAVY_BALL}),
}
