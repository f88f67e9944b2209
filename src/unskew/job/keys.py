"""A job's keys, each checked by itself. `Job` adds the checks of one against another."""

from __future__ import annotations

from pydantic import Field

from unskew.analyses.spec import AnalysisSpec, ValidationSpec
from unskew.base.settings import Settings
from unskew.data.spec import BUILT_IN, DataSpec
from unskew.dp.budget import Guarantee
from unskew.job.sections import FederationSpec, Privacy
from unskew.job.simulation import SimulationSpec
from unskew.models.spec import ModelSpec
from unskew.strategies.method import Method
from unskew.strategies.train import Train


class JobKeys(Settings):
    title: str = Field("", max_length=200, description="The study's name, shown to whoever approves it.")
    purpose: str = Field(
        "", max_length=4000, description="Why it is run, in a few plain sentences for whoever approves it."
    )
    seed: int = Field(0, ge=0, lt=2**63, description="Every random choice derives from it.")
    passes: float | None = Field(
        None,
        gt=0,
        le=1e9,
        description="The budget: stop once the honest sites have trained on this many times the rows they"
        " hold. Default: a number that suits the data's size.",
    )
    rounds: int | None = Field(None, ge=0, description="Or this budget: updates of the global model.")
    evaluate_every: int | None = Field(
        None,
        ge=1,
        description="Rounds between scores. Default: about 50 scores a run. The guard allows 100 on"
        " held-back rows.",
    )
    data: DataSpec = Field(default_factory=DataSpec)
    model: ModelSpec = Field(default_factory=ModelSpec)
    method: Method = Field(default_factory=lambda: Method.model_validate({}))
    train: Train = Field(default_factory=Train)
    analysis: AnalysisSpec | None = None
    validation: ValidationSpec | None = None
    simulation: SimulationSpec = Field(default_factory=SimulationSpec)
    federation: FederationSpec = Field(default_factory=FederationSpec)
    privacy: Privacy = Field(default_factory=Privacy)

    @property
    def code(self) -> tuple[str, ...]:
        """The user's functions and parts, each as module:name."""
        return (*self.model.code, *self.method.plug_ins)

    @property
    def to_allow(self) -> tuple[str, ...]:
        """What a party runs or fetches only if its operator has allowed that name."""
        return (*self.model.to_allow, *self.method.plug_ins)

    @property
    def is_guarded(self) -> bool:
        """A reference method sends nothing anywhere."""
        return self.privacy.guard and not self.method.loop.is_reference

    @property
    def guarantee(self) -> Guarantee | None:
        """None without `privacy.epsilon`, and for a reference method, which sends nothing anywhere."""
        privacy = self.privacy
        if privacy.epsilon is None or self.method.loop.is_reference:
            return None
        return Guarantee(privacy.epsilon, privacy.delta, privacy.colluders, privacy.unit)

    @property
    def leaves_sites_out(self) -> bool:
        """Whether its model is trained again without each site. A fit needs no such thing."""
        return bool(self.validation and self.validation.new_site and not self.analysis)

    @property
    def has_test(self) -> bool:
        """Whether the server scores the model itself. If not, the sites keep rows back."""
        built_in = isinstance(self.data.source, str) and self.data.source in BUILT_IN
        return bool(self.data.test) or (built_in and not self.privacy.blind_server)

    @property
    def holds_back(self) -> bool:
        """Whether the model is scored on rows that the sites keep back."""
        return self.data.holdout > 0 and not self.has_test

    @property
    def seeded_holdout(self) -> float:
        """The share that a site keeps back by the seed. Under `privacy.epsilon` its secret picks the rows."""
        return 0.0 if self.has_test or self.guarantee else self.data.holdout

    @property
    def waits_for_all(self) -> bool:
        return not (self.federation.quorum or self.method.tolerate)

    @property
    def shows_differences(self) -> bool:
        """Whether two of its totals over different sites can be subtracted, which noise for ε rules out."""
        return self.guarantee is None
