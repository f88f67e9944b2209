"""An analysis from its first sum to its finding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from unskew.analyses.curves.kaplan_meier import curves
from unskew.analyses.describe.table import describe
from unskew.analyses.disclosure.overlap import THINNED, clear
from unskew.analyses.disclosure.releases import Cover, remembered
from unskew.analyses.fits.design import Predictor
from unskew.analyses.fits.fit import fit
from unskew.analyses.results import AnyFinding, FitResult, StudyRecord
from unskew.analyses.statistic import Sites
from unskew.analyses.study import ENOUGH, CohortRows
from unskew.analyses.validation.of_fit import validate_fit
from unskew.analyses.validation.scheme import Scheme
from unskew.base.text import listed
from unskew.data.names import name_key

_TYPES = {"id": "names or IDs", "text": "free text", "unsure": "too few values to tell"}


class Holdings(StudyRecord):
    """What a site says of itself by name: for `describe` its columns' types, and its earlier analyses.

    For the others, a site of twenty people says which of the analysis's columns are `empty` there.
    """

    columns: dict[str, str]
    covers: list[Cover]
    empty: list[str]

    @classmethod
    def of(cls, cohort: CohortRows) -> Holdings:
        table, seat = cohort.as_read, cohort.seat
        names = [
            name for name in table.names if name in table.roles and cohort.study.analysis.name == "describe"
        ]
        columns = {name: _TYPES.get(table.roles[name], table.roles[name]) for name in names}
        for name in names:
            columns[name] += f" in {unit}" if (unit := table.convention(name).unit) else ""
        analysis = cohort.study.analysis
        needed = analysis.columns if analysis.name != "describe" and cohort.people() >= ENOUGH else ()
        known = {name_key(column.name) for column in cohort.study.schema.columns}
        return cls(
            columns=columns,
            covers=[own for own in remembered(seat.memory or {}) if own.run != seat.run],
            empty=[name for name in needed if name_key(name) in known and not cohort.filled(name).any()],
        )


class Conclusion(StudyRecord):
    """What the server and every site keep."""

    finding: AnyFinding
    predictor: Predictor | None = None


def analyse(sites: Sites, holdings: Mapping[str, Holdings]) -> Conclusion:
    study, predictor = sites.study, None
    for name in study.analysis.columns:
        study.column(name)
    earlier = sorted({cover for own in holdings.values() for cover in own.covers})
    lacks = {site: own.empty for site, own in holdings.items() if own.empty}
    notes = [f"{site} has no value of {listed(own)}, so it adds no row." for site, own in lacks.items()]
    finding: AnyFinding
    if study.analysis.is_fit:
        finding, predictor = _validated_fit(sites, earlier, len(sites.names) - len(lacks))
    elif study.analysis.is_survival:
        finding = curves(sites, clear(sites, earlier))
    else:
        finding = describe(
            sites, clear(sites, earlier), {site: own.columns for site, own in holdings.items()}
        )
    changes = {
        "notes": notes + [THINNED] * finding.flow.thinned + finding.notes,
        "sites": [site for site in finding.sites if site not in lacks],
    }
    return Conclusion(finding=finding.model_copy(update=changes), predictor=predictor)


def _validated_fit(sites: Sites, earlier: Sequence[Cover], expected: int) -> tuple[FitResult, Predictor]:
    if sites.study.validation:
        Scheme.of_fit(sites.study)  # so that a mistake in it stops the job before any figure is released
    found, predictor, step, with_rows = fit(sites, earlier)
    changes = dict(validate_fit(sites, step)) if sites.study.validation else {}
    if with_rows < expected:
        few = f"At {expected - with_rows} of these {expected} sites, every row has a gap in some term."
        changes["notes"] = [*found.notes, few]
    return found.model_copy(update=changes), predictor
