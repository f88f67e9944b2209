"""A job with [analysis]. It keeps no checkpoint: after a restart its few sums are asked again."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from pydantic import ValidationError

from unskew.analyses.run import Conclusion, Holdings, analyse
from unskew.analyses.statistic import Statistic
from unskew.analyses.study import StudyContext
from unskew.base.files import write_atomically
from unskew.base.text import listed, natural_key
from unskew.base.wording import counted
from unskew.errors import BadMessage, InputError, RunError
from unskew.protos.requests import AskHoldings, Conclude, HoldingsReply
from unskew.reports.analysis.folder import write_conclusion
from unskew.secagg.roster import SumFailed
from unskew.server.run.run import Analysis, Run, Watch
from unskew.sums.federation import Roster

log = logging.getLogger(__name__)

T = TypeVar("T")
_MOST_HOLDINGS = 2**24  # bytes
_USUAL_SUMS = 15


class Statistics(Analysis):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.study, self.names = (
            StudyContext.of(self.federation.context),
            sorted(run.census.sites, key=natural_key),
        )
        self._watch: Watch = lambda line: None
        self._sums, self._began = 0, time.monotonic()

    def carry_out(self, watch: Watch) -> dict[str, Any]:
        self._watch, name = watch, self.study.analysis.name
        absent = self._left_out()
        self.run.keep_census()
        write_atomically(self.folder.path / "job.toml", self.folder.job.to_toml())
        self.folder.note(analysis=name, job_hash=self.job.hash, sites=self.names)
        log.info("Running %s at %s.", name, counted(len(self.names), "site"))
        try:
            found = analyse(self, self.federation.with_retries(self._holdings))
        except InputError as error:
            raise Refused(str(error)) from None
        finding = found.finding.model_copy(update={"notes": [*absent, *found.finding.notes]})
        return self._conclude(found.model_copy(update={"finding": finding}))

    def sum(self, statistic: Statistic[T]) -> T:
        self.env.grid.limit_replies(statistic.layout(self.federation.context).form.nbytes + 2**21)
        total = self._of_all(partial(self.federation.sum, statistic, Roster.whole(self.names)))
        self._sums += 1
        self._watch({"round": self._sums, "progress": self._sums / (self._sums + _USUAL_SUMS / 3)})
        return total

    def _left_out(self) -> list[str]:
        """Figures without a site are not those of pooling, so only a quorum lets them pass."""
        accounts = self.accounts
        failed = {site: cause for site, cause in accounts.causes.items() if site not in self.names}
        if self.job.federation.quorum is None and any("no rows" not in cause for cause in failed.values()):
            raise RunError(
                f"{listed(failed)} cannot take part. {accounts.explain()}. Mend that, or set"
                " federation.quorum to go on without it."
            )
        return [f"{listed(failed)} had no part in it. {accounts.explain()}."] if failed else []

    def _of_all(self, work: Callable[[], T]) -> T:
        self.federation.begin(self.names)
        self.federation.least = len(self.names)
        try:
            return work()
        except SumFailed as error:
            raise RunError(f"{error} {self.accounts.explain(str(error))}".strip()) from None
        finally:
            self.federation.end()

    def _holdings(self) -> dict[str, Holdings]:
        def read(site: str, reply: HoldingsReply) -> Holdings:
            try:
                return Holdings.model_validate_json(reply.text)
            except ValidationError:
                raise BadMessage("its list of columns is malformed") from None

        with suppress(KeyError, ValidationError):
            return {site: Holdings.model_validate_json(self.run.census.holdings[site]) for site in self.names}
        self.env.grid.limit_replies(_MOST_HOLDINGS)
        asked = dict.fromkeys(self.names, AskHoldings())
        found = self._of_all(lambda: dict(self.federation.each(asked, read)))
        if lacking := [site for site in self.names if site not in found]:
            raise RunError(f"The analysis needs {listed(lacking)}. {self.accounts.explain()}.")
        return {site: found[site] for site in self.names}

    def _conclude(self, conclusion: Conclusion) -> dict[str, Any]:
        federation, request = self.federation, Conclude(text=conclusion.model_dump_json())
        result = write_conclusion(self.folder.path, conclusion, self.federation.context)
        told: set[str] = set()

        def tell() -> None:
            with federation.optional():
                for site, _ in federation.each(
                    dict.fromkeys(set(self.names) - told, request), lambda *_: None
                ):
                    told.add(site)

        federation.with_retries(tell)
        if missed := [site for site in self.names if site not in told]:
            log.warning("%s may not have the result; if not, send them %s.", listed(missed), self.folder.path)
        self._watch({"round": self._sums, "progress": 1.0})
        self.accounts.seconds += time.monotonic() - self._began
        return self.run.close(result | self.accounts.totals())


class Refused(RunError):
    """The job asks what its data cannot give, so no restart would help."""

    exit_code = InputError.exit_code
