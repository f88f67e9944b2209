"""Writing report.html. Matplotlib and Jinja are imported only when a page is made."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unskew import __version__, migrations
from unskew.base.files import write_atomically
from unskew.base.folders import RESULT, read_json
from unskew.base.text import printable
from unskew.errors import InputError
from unskew.reports.audit_result import AUDIT, AuditResult

log = logging.getLogger(__name__)

REPORT = "report.html"
SITE = "site.json"  # marks a site's folder


def write_report(folder: str | Path, out: Path | None = None) -> Path:
    """Write the page of a run, finished or not, of a site, a comparison or an audit. Returns its path."""
    folder = Path(folder)
    if (folder / "identity.json").exists() and not (folder / "compare.json").exists():
        raise InputError(
            f"The comparison in {folder} has not finished. Its runs can be reported singly: give a folder"
            f" in {folder / 'runs'}."
        )
    if not any(
        (folder / name).exists() for name in ("compare.json", "run.json", "evaluation.json", SITE, AUDIT)
    ):
        raise InputError(
            f"{folder} holds no run. Give the --out folder of simulate, serve, join, compare or audit."
        )
    if (folder / SITE).exists() and not (folder / RESULT).exists():
        raise InputError(
            f"The site in {folder} has no model yet. Its report comes when the run has finished."
        )
    if (
        not (folder / RESULT).exists()
        and (mark := folder / "run.json").exists()
        and "analysis" in migrations.read("run", mark)
    ):
        raise InputError(f"The analysis in {folder} has not finished, so it has no report.")
    try:
        page = _page(folder)
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise InputError(
            f"A file in {folder} is damaged ({type(error).__name__}: {printable(str(error))}). Restore it."
        ) from error
    write_atomically(out := out or folder / REPORT, page)
    return out


def leave_report(folder: Path, result: Mapping[str, Any] | None = None) -> None:
    """The page at the end of a run, whose `result` is not on disk yet, of a site or of a comparison."""
    try:
        write_atomically(folder / REPORT, _page(folder, result))
    except Exception as error:  # no page is worth a finished run
        log.warning("No report was written (%s). Try `unskew report %s`.", printable(str(error)), folder)


def _page(folder: Path, result: Mapping[str, Any] | None = None) -> bytes:
    import jinja2

    from unskew.reports import audit_page, comparison_page, evaluation_page, run_page, site_page
    from unskew.reports.analysis import audit as analysis_audit
    from unskew.reports.analysis import page as analysis_page

    if result is None and (folder / RESULT).exists():
        result = found if "analysis" in (found := read_json(folder / RESULT)) else None
    if result and "analysis" in result:
        name, content = "analysis.html", analysis_page.content(folder, result)
    elif (folder / "compare.json").exists():
        name, content = "comparison.html", comparison_page.content(folder)
    elif (folder / AUDIT).exists():
        if (audit := AuditResult.read(folder)).analysis:
            name, content = "analysis_audit.html", analysis_audit.content(audit)
        else:
            name, content = "audit.html", audit_page.content(folder)
    elif evaluation_page.is_evaluation(folder):
        name, content = "evaluation.html", evaluation_page.content(folder, result)
    elif (folder / SITE).exists():
        name, content = "site.html", site_page.content(folder)
    else:
        name, content = "run.html", run_page.content(folder, result)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("unskew.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["code"] = with_code
    return templates.get_template(name).render(content, version=__version__).encode(errors="replace")


def with_code(text: str) -> str:
    from markupsafe import Markup, escape

    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))
