"""What an analysis leaves in the server's folder and in each site's, but for the page."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from unskew.analyses.run import Conclusion
from unskew.analyses.study import StudyContext
from unskew.base.files import write_atomically
from unskew.base.folders import FORMAT
from unskew.queries import disclosures
from unskew.reports.analysis.tables import files
from unskew.sums.query import Context
from unskew.trained.formula import formula_of
from unskew.trained.model import save_model


def write_conclusion(folder: Path, conclusion: Conclusion, context: Context) -> dict[str, Any]:
    """Write the tables, and a fit's model. Returns the result."""
    job, finding, study = context.job, conclusion.finding, StudyContext.of(context)
    for name, table in files(finding).items():
        write_atomically(folder / f"{name}.csv", table.csv())
    if conclusion.predictor:
        formula, schema = formula_of(conclusion.predictor, study)
        save_model(folder, formula, job.model, schema, job.data.with_value("use", study.analysis.columns))
    sites = len(finding.sites)
    return {"format": FORMAT, **finding.model_dump(mode="json")} | {
        "title": job.title,
        "privacy": {"masked": sites > 1, "guarded": study.guarded},
        "disclosed": {
            "server": disclosures.to_server(job, sites=sites),
            "sites": disclosures.analysis_to_sites(job),
        },
        "job_hash": job.hash,
        "job": job.to_wire(),
    }
