"""An analysis from its first sum to its finding."""

from __future__ import annotations

from collections.abc import Mapping

from unskew.analyses.curves.kaplan_meier import curves
from unskew.analyses.describe.table import describe
from unskew.analyses.disclosure.overlap import THINNED, clear
from unskew.analyses.disclosure.releases import Cover, remembered
from unskew.analyses.fits.design import Predictor
from unskew.analyses.fits.fit import fit
from unskew.analyses.results import AnyFinding, StudyRecord
from unskew.analyses.statistic import Sites
from unskew.analyses.study import CohortRows

_FEW_SITES = "The range for a new site needs three sites with twenty people, and five of each outcome."
_TYPES = {"id": "names or IDs", "text": "free text", "unsure": "too few values to tell"}


class Holdings(StudyRecord):
    """What a site says of itself by name: for `describe` its columns' types, and its earlier analyses."""

    columns: dict[str, str]
    covers: list[Cover]

    @classmethod
    def of(cls, cohort: CohortRows) -> Holdings:
        table, seat = cohort.as_read, cohort.seat
        names = [
            name for name in table.names if name in table.roles and cohort.study.analysis.name == "describe"
        ]
        columns = {name: _TYPES.get(table.roles[name], table.roles[name]) for name in names}
        for name in names:
            columns[name] += f" in {unit}" if (unit := table.convention(name).unit) else ""
        return cls(
            columns=columns, covers=[own for own in remembered(seat.memory or {}) if own.run != seat.run]
        )


class Conclusion(StudyRecord):
    """What the server and every site keep."""

    finding: AnyFinding
    predictor: Predictor | None = None


def analyse(sites: Sites, holdings: Mapping[str, Holdings]) -> Conclusion:
    study, predictor = sites.study, None
    for name in study.analysis.columns:
        study.column(name)
    for name in study.validation.subgroups if study.validation else ():
        study.levels(name)
    earlier = sorted({cover for own in holdings.values() for cover in own.covers})
    finding: AnyFinding
    if study.analysis.is_fit:
        finding, predictor = fit(sites, earlier)
        if finding.new_site and None in finding.new_site.values():
            finding = finding.model_copy(update={"notes": [*finding.notes, _FEW_SITES]})
    elif study.analysis.is_survival:
        finding = curves(sites, clear(sites, earlier))
    else:
        finding = describe(
            sites, clear(sites, earlier), {site: own.columns for site, own in holdings.items()}
        )
    notes = [THINNED] * finding.flow.thinned + finding.notes
    return Conclusion(finding=finding.model_copy(update={"notes": notes}), predictor=predictor)
