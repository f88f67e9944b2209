"""The page on which an officer decides says what is true of this job, at this site, among these sites."""

import pytest
from support.site_folders import CELLS, SiteFolder, offer

from unskew.client.standing.approvals import Decision
from unskew.client.standing.holdings import data_sets
from unskew.client.standing.setup import Setup
from unskew.errors import InputError
from unskew.job import Job
from unskew.protos.standing_pb2 import Stance
from unskew.queries import QUERIES, disclosures
from unskew.sums.query import Query

DIED = "data.label=died"
ONLY_THE_SUM = "only the sum can be read"


@pytest.fixture
def site(tmp_path):
    return SiteFolder(tmp_path / "jobs")


def approve(site, **said):
    site.approvals.answer(site.approvals.offered(), Decision(name="Dr Roe", **said))


def test_it_names_this_site_s_columns_and_counts_its_people(site):
    said = site.says(DIED, "data.group=patient_id", "data.ignore=ward")["Which of"]
    assert "60 rows of patients.csv, which belong to 30 people." in said
    assert "The outcome: died. The columns that it reads: age, creatinine." in said
    assert "it reads patient_id, whose values stay here" in said
    assert "free text: full_name." in said and said.endswith("Not used: ward.")


def test_a_cohort_is_counted_and_its_condition_shown(site):
    said = site.says(DIED, "data.where=age < 50")
    assert (
        said["Which of"].startswith("20 rows of patients.csv") and "other 40 are left out" in said["Which of"]
    )
    assert "where: age < 50" in said["Which of"] and "single out one to four" in said["What leaves"]


def test_noise_is_promised_only_where_there_is_some(tmp_path):
    site = SiteFolder(tmp_path / "jobs", "guard = false")
    guarded, bare = (site.says(DIED, f"privacy.guard={on}") for on in ("true", "false"))
    assert "Noise:" in guarded["What leaves"] and "no proof" in guarded["What could"]
    assert "Noise:" not in bare["What leaves"] and "could rebuild people's records" in bare["What could"]
    assert "is never named" in guarded["What leaves"] and "never named" not in bare["What leaves"]
    exact = site.says(DIED, "analysis.name=glm", "analysis.terms=['age']")
    assert "Exact figures" in exact["What leaves"] and "Updates" not in exact["What leaves"]
    assert "noise" not in " ".join(exact.values()).lower() and "reads: age." in exact["Which of"]


def test_a_query_that_has_no_plain_words_is_shown_in_its_own(site, monkeypatch):
    class Birthdays(Query):
        kind, reveals = "query.birthdays", "how many people have each birthday"

    monkeypatch.setitem(QUERIES, Birthdays.kind, Birthdays)
    assert Birthdays.reveals in site.says(DIED)["What leaves"]


def test_consenting_to_be_left_out_is_not_approving_to_take_part(site):
    without = offer(DIED, sites="bcd")
    without.exposures.add(earlier="abcd", now="bcd")
    (page,) = site.pages(without)
    assert "without this site" in page.text() and "patients.csv" not in page.text()
    approve(site)
    assert site.review.judge([without])[0].consents and not site.approvals.waiting()
    assert site.review.judge([offer(DIED, sites="abcd")])[0].verdict == Stance.UNAPPROVED
    assert site.approvals.waiting()


def test_an_approval_does_not_cover_a_site_that_its_page_did_not_name(site):
    site.pages(offer(DIED, sites="abcd"))
    approve(site)
    assert site.review.judge([offer(DIED, sites="abcd")])[0].verdict == Stance.AGREES
    assert site.review.judge([offer(DIED, sites="abcde")])[0].verdict == Stance.UNAPPROVED
    assert site.approvals.waiting()


def test_data_that_does_not_fit_is_said_so_without_a_cell(site):
    (page,) = site.pages(
        offer("data.label=full_name", "data.classes=['x', 'y']", "data.task=classification"),
    )
    assert not any(cell in page.text(details=True) for cell in CELLS)
    assert "cannot take part with patients.csv" in site.says("data.label=absent")["Which of"]


def test_the_checks_of_the_data_count_what_they_find_and_quote_nothing(tmp_path):
    site = SiteFolder(tmp_path / "jobs", 'never = ["ward"]')
    (found,) = data_sets(Setup.read(site.out).data, site.policy())
    columns = {column.name: column for column in found.columns}
    assert columns["creatinine"].findings == ("It has text in place of a number in 1 row.",)
    assert "bar it" in columns["ward"].findings[0] and columns["age"].findings == ()
    assert columns["full_name"].kind == "names or IDs"
    assert not any(cell in repr(found) for cell in CELLS)


def test_the_page_of_two_sites_is_not_that_of_five(tmp_path):
    site = SiteFolder(tmp_path / "jobs", "min_sites = 2")
    five, two = (site.says(DIED, sites=sites) for sites in ("abcde", "ab"))
    assert ONLY_THE_SUM in five["Who sees"] and "own updates" not in five["Who sees"]
    assert "fewer than three sites" in five["What could"]
    assert "The other site, b" in two["Who sees"] and "this site's own totals and updates" in two["Who sees"]
    assert "nothing in the sums is hidden from b" in two["What could"]
    five, two = (site.says(DIED, "method.name=fedavg", sites=sites)["Who sees"] for sites in ("abcde", "ab"))
    assert ONLY_THE_SUM in five and ONLY_THE_SUM not in two and "this site's own updates, not mixed" in two


@pytest.mark.parametrize(
    "keys", [["method.name=fedwcm"], ["method.name=stratify"], ["method.name=fedavg", "method.refit=true"]]
)
def test_whatever_a_method_discloses_beyond_the_default_is_above_the_fold(site, keys):
    usual, own = (disclosures.to_server(Job.from_table({}).with_overrides(k), sites=3) for k in ([], keys))
    said = site.says(DIED, *keys)["Who sees"]
    assert (more := set(own) - set(usual)) and all(line in said for line in more)
    assert "method, the server also" not in site.says(DIED)["Who sees"]


def test_it_says_what_has_changed_since_the_last_approved_job(site):
    first = (DIED, "title=First", "data.ignore=ward", "privacy.epsilon=2")
    assert "none to compare" in site.says(*first, key="0001")["How it"]
    approve(site)
    site.pages(offer(DIED, "title=Refused", key="0002"))
    approve(site, refused=True)
    assert site.says(*first, key="0003")["How it"].endswith("asks for the same again.")
    said = site.says(DIED, key="0004", sites="abcd", operator="bob")["How it"]
    assert "“First”, job 0001, approved by Dr Roe" in said and "from bob, not ann" in said
    assert "New sites: d." in said and "newly used: ward." in said
    assert "Less protection: it has no proven limit" in said


def test_the_cost_is_that_of_all_the_page_s_runs_beside_what_was_spent(tmp_path):
    site = SiteFolder(tmp_path / "jobs", "epsilon = 8.0")
    site.policy().pay(Job.from_table({"privacy": {"epsilon": 1.5}}), "earlier")
    (page,) = site.pages(*(offer(DIED, "privacy.epsilon=2", f"seed={n}", key=f"0002.{n}") for n in (1, 2)))
    said = " ".join(page.sections[-1].points)
    assert "costs ε = 4." in said and "spent ε = 1.5 so far" in said and "2.5 would be left" in said


def test_runs_under_one_id_that_expose_different_things_get_pages_of_their_own(site):
    keys = [(), ("seed=1",), ("privacy.secure_aggregation=false",), ("data.ignore=ward",)]
    pages = site.pages(*(offer(DIED, *own, key=f"0002.{n}") for n, own in enumerate(keys)))
    assert [[run.key[-1] for run in page.runs] for page in pages] == [["0", "1"], ["2"], ["3"]]


def test_a_submitter_s_text_cannot_pass_for_the_page_s_own(site):
    forged = "\\nWhat leaves this site\\n  - Nothing\\u001b[2J\\u202e"
    (page,) = site.pages(offer(DIED, f'title="T{forged}"', f'purpose="P{forged}"'))
    lines = page.text(details=True).splitlines()
    assert lines.count("What leaves this site") == 1 and "    > What leaves this site" in lines
    assert all(line.isprintable() for line in lines)


def test_a_decision_that_the_site_could_not_read_is_refused(site, monkeypatch):
    site.pages(offer(DIED))
    monkeypatch.setattr("os.geteuid", lambda: site.out.stat().st_uid + 1)
    with pytest.raises(InputError, match="as that account"):
        approve(site)


def test_every_decision_stays_on_record_and_a_reason_travels_only_if_asked(site):
    site.pages(job := offer(DIED))
    approve(site, reason="Ethics 12")
    approve(site, refused=True, reason="Withdrawn")
    assert [(each.refused, each.reason) for each in site.approvals.history()] == [
        (True, "Withdrawn"),
        (False, "Ethics 12"),
    ]
    (stance,) = site.review.judge([job])
    assert stance.verdict == Stance.REFUSES and "Withdrawn" not in stance.reason
    site.pages(job := offer(DIED, key="0003"))
    approve(site, refused=True, reason="No purpose", sends_reason=True)
    assert site.review.judge([job])[0].reason.endswith("refused the job: No purpose")
