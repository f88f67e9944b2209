"""What a site would get without the federation."""

from __future__ import annotations

from torch import Tensor, nn

from unskew.base.rng import seed_for, stream
from unskew.client.site import Site
from unskew.client.training.trainer import Trainer
from unskew.strategies.parts.loops import Alone, default_passes
from unskew.strategies.parts.optimizers import Momentum
from unskew.strategies.state import Facts
from unskew.strategies.train import Train


def train_alone(site: Site, start: tuple[Tensor, Tensor], passes: float | None, train: Train) -> nn.Module:
    """Train on the site's own rows with `pooled`'s recipe, sized for them. `train` overrides its keys."""
    if site.briefing.job.model.name == "trees":
        return site.grower.alone()
    model, samples, seed = site.briefing.model, site.worker.samples, site.job.seed
    defaults = Alone().defaults(Facts(1, len(samples), 0, None, 0)) | {"momentum": Momentum().beta}
    trainer = Trainer(
        model,
        samples,
        train.over(defaults),
        site.briefing.task.training_loss(),
        lambda name: stream(seed, "alone", name, site.name),
    )
    model.write(*start)
    model.generator.manual_seed(seed_for(seed, "alone", "dropout", site.name))
    return model.write(trainer.alone(start[0], passes or default_passes(len(samples))))
