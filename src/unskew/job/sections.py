"""The sections of a job that say how the federation itself behaves."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from unskew.base.settings import Settings


class FederationSpec(Settings):
    """Whom the server waits for, and how long."""

    sites: int | None = Field(
        None,
        ge=1,
        description="Wait for this many sites before starting. Default: all that were provisioned.",
    )
    quorum: int | None = Field(
        None,
        ge=1,
        description="At the deadline, go on if this many sites answered; a rejected reply is an answer."
        " Default: all that were asked, less `method.tolerate`.",
    )
    deadline: float = Field(600.0, gt=0, description="Seconds to wait for a round's replies.")


class Privacy(Settings):
    """What is kept from the server, beyond each site's class counts."""

    guard: bool = Field(
        True,
        description="Noise under every gradient and update, and five people behind every name and figure."
        " Only sites that agree take a job without it. Left out, a paper's method is simulated without.",
    )
    blind_server: bool = Field(
        False, description="The server never learns class names or feature statistics."
    )
    secure_aggregation: bool | None = Field(
        None,
        description="The server sees only the sum of the updates. Left out, a guarded job masks wherever its"
        " method allows it, and without the guard only auto and summed do.",
    )
    epsilon: float | None = Field(
        None,
        ge=1e-3,
        description="Differential privacy for all that the job releases: census, training and scores. Less is"
        " more private; 1 to 8 is usual. Default: none.",
    )
    delta: float = Field(
        1e-6,
        ge=1e-10,
        le=0.1,
        description="With `epsilon`: the chance that its bound fails. Keep it below 1 / rows.",
    )
    colluders: int = Field(
        1,
        ge=0,
        description="With `epsilon`: sites that may side with the server. The others' noise is enough.",
    )
    unit: Literal["row", "group"] = Field(
        "row",
        description="What `epsilon` protects: a row, or all of a site's rows with one value of `data.group`.",
    )
