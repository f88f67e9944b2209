"""Who learns what from a job, derived from what its parts declare."""

from __future__ import annotations

from unskew.job.job import Job
from unskew.strategies import auto
from unskew.strategies.method import Method


def to_server(job: Job, method: Method | None = None) -> list[str]:
    """Given no settled `method`, the worst case over all that `auto` may choose."""
    methods = [method] if method else auto.candidates(job.method)
    if job.privacy.blind_server:
        lines = [
            "the pooled count of each class by placeholder, and the input's shape; no names or statistics"
        ]
    else:
        lines = ["the pooled totals: class and column names, categories, class counts, means and variances"]
    lines.append("how many classes a site holds in effect, on average")
    lines.append("which sites share a label or category, as encrypted tokens that any site's kit can name")
    if job.secure:
        lines.append("the weighted mean of each round's updates, and no single update")
    else:
        lines.append("each site's updates, from which its mix of labels can be estimated")
    if job.data.classes or any("size" in method.needs() for method in methods):
        lines.append("each site's number of training rows")
    for method in methods:
        lines += [line for _, part in method.parts() for line in part.discloses()]
        if method.loop.shares_batch and job.model.name not in ("linear", "mlp") and not job.secure:
            lines.append("with BatchNorm, each site's mean and variance at every such layer, in every step")
        if method.refit:
            lines.append("pooled moments of the last layer's inputs, by class, and scores on validation rows")
    if job.data.holdout > 0 and not job.has_test:
        lines.append("the pooled confusion matrix and score histograms of the held-back rows")
        lines.append("each site's accuracy on its held-back rows, unless it declines with `join --no-score`")
    return list(dict.fromkeys(lines))


def to_sites() -> list[str]:
    return [
        "the pooled totals, with names; a class or category held by one site alone shows that site's count",
        "the names of the other sites, the global model of each round, and the final scores",
        "where sites share a batch through BatchNorm, the batch's mean and variance at every such layer",
    ]


def page(job: Job) -> str:
    """One page for a site's operator, or for whoever must approve the job."""
    method = job.method
    recipe = ", ".join(f"{slot} {part.name}" for slot, part in method.parts())
    passes = f"{job.passes:g} passes" if job.passes else "the default number of passes"
    budget = passes if job.rounds is None else f"{job.rounds:,} rounds"
    code = (
        f"your copy of {job.model.name}, only with --allow" if job.model.is_factory else "none beside unskew"
    )
    lines = [
        f"Job hash: {job.hash}",
        f"Method:   {method.name} ({'worst case; the census decides' if method.name == 'auto' else recipe})",
        f"Model:    {job.model.name}, for {budget}",
        f"Code run at a site: {code}",
        "",
        "The server learns:",
        *(f"  - {line}" for line in to_server(job)),
        "The other sites learn:",
        *(f"  - {line}" for line in to_sites()),
        "",
        "No row leaves a site. The census adds class counts and feature statistics under CKKS encryption and",
        "pairwise masks; training can still show what it hides. There is no differential privacy.",
        f"To run this job and no other: unskew join --accept {job.hash} ...",
    ]
    return "\n".join(lines)
