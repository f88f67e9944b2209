"""The console in a real browser, before a real server and three sites."""

import json
import re
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from rig import until
from standing_rig import OPERATOR, StandingRig
from support.federation import in_thread
from support.headless_browser import CHROMIUM

from unskew.kits.provision import provision

PATIENCE = 90_000  # ms
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium")
expect.set_options(timeout=PATIENCE)

SITES = ("north", "south", "west")
MARKUP = "<img src=x onerror=alert(1)>"
JOB = """title = "{title}"
purpose = "To learn who dies.</blockquote><script>alert(2)</script>"
rounds = {rounds}
evaluate_every = 1

[data]
source = "data/north.csv"
label = "died"

[model]
name = "linear"
"""


def write_table(path, seed):
    rng = np.random.default_rng(seed)
    age, dose = rng.integers(30, 90, 150), rng.normal(size=150)
    rows = (f"{a},{d:.3f},{'yes' if a + 10 * d > 60 else 'no'}" for a, d in zip(age, dose, strict=True))
    path.write_text("\n".join([f"age,{MARKUP},died", *rows]))


class Consoles:
    """Each party's console, open in a tab of one browser."""

    def __init__(self, rig, context):
        self.rig, self.context, self.trouble = rig, context, []
        context.on("dialog", lambda dialog: (self.trouble.append(dialog.message), dialog.dismiss()))
        context.on("weberror", lambda error: self.trouble.append(error.error))
        context.on("request", self._note_if_outside)
        self.server = rig.stand()
        for name in SITES:
            rig.site(name, "--report" if name == "north" else "--no-report", approve=True)
        parties = {OPERATOR: rig.operate("console")}
        for name in SITES:
            until((rig.folder / name / "setup.json").exists, rig.logs)
            parties[name] = rig.command("console", "--out", name)
        for party in parties.values():
            party.says("Open that link")
        self.links = {name: party.log.splitlines()[0] for name, party in parties.items()}
        self.tabs = {name: context.new_page() for name in parties}

    def _note_if_outside(self, request):
        if not request.url.startswith("http://127.0.0.1:"):
            self.trouble.append(request.url)

    def home(self, name):
        self.tabs[name].goto(self.links[name])
        return self.tabs[name]

    def check(self, text):
        tab = self.home(OPERATOR)
        tab.get_by_role("link", name="Submit a job").click()
        file = {"name": "job.toml", "mimeType": "text/plain", "buffer": text.encode("utf-16")}
        tab.get_by_label("A job file").set_input_files(file)
        tab.get_by_role("button", name="Check the job").click()
        return tab

    def enqueue(self, title, rounds=3):
        (self.rig.data / "job.toml").write_text(JOB.format(title=title, rounds=rounds))
        return self.rig.enqueue()

    def read(self, site, title):
        tab = self.home(site)
        tab.get_by_role("link", name=title).click()
        expect(tab.get_by_role("heading", level=1)).to_have_text(title)
        return tab

    def decide(self, tab, verdict, reason="Ethics 12"):
        tab.get_by_label("Your name").fill("Dr Roe")
        tab.get_by_label("Your reason").fill(reason)
        tab.get_by_role("button", name=verdict).click()


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with StandingRig(tmp_path_factory.mktemp("console")) as rig, sync_playwright() as driver:
        rig.data.mkdir()
        for seed, name in enumerate(SITES):
            write_table(rig.data / f"{name}.csv", seed)
        provision(rig.kits, rig.host, SITES, operators=[OPERATOR])
        flags = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        context = driver.chromium.launch(executable_path=CHROMIUM, args=flags).new_context()
        context.set_default_timeout(PATIENCE)
        yield Consoles(rig, context)


@pytest.fixture
def consoles(running):
    yield running
    for job in running.rig.remote.status()["jobs"]:
        if not job["ended"]:
            running.rig.remote.cancel(job["id"])
    for tab in running.tabs.values():
        tab.goto("about:blank")
    assert running.trouble == [] and "Traceback" not in running.rig.logs()


def main(tab):
    return expect(tab.get_by_role("main"))


def tab_to(tab, words):
    """With the keyboard alone, to the link, field or button that has these words."""
    for _ in range(40):
        tab.keyboard.press("Tab")
        if words in tab.evaluate("(document.activeElement.labels?.[0] ?? document.activeElement).innerText"):
            return
    pytest.fail(f"The keyboard does not reach {words!r}.")


def test_from_submitting_through_a_refusal_and_the_approvals_to_the_report(consoles):
    rig, text = consoles.rig, JOB.format(title="Deaths", rounds=3)
    ann = consoles.check(text.replace("label", "lable"))
    expect(ann.get_by_role("alert")).to_contain_text("did you mean 'label'?")
    ann.get_by_label("the job's text").fill(text)
    ann.get_by_role("button", name="Check the job").click()
    main(ann).to_contain_text(re.compile(r"1\d\d at 3 sites\s*Rounds\s*3"))
    assert rig.remote.status()["jobs"] == []
    form = ann.locator("form[action='/submit']").evaluate("form => Object.fromEntries(new FormData(form))")
    ann.get_by_role("button", name="Submit this job").click()
    assert ann.request.post(ann.url.partition("/jobs")[0] + "/submit", form=form).ok  # as by a double click
    assert len(rig.remote.status()["jobs"]) == 1
    main(ann).to_contain_text("waits for north, south, west: its operator has yet to approve")

    west = consoles.read("west", "Deaths")
    west.get_by_label("also send my reason").check()
    consoles.decide(west, "Refuse", "No ethics number")
    main(west).to_contain_text("Refused by Dr Roe")
    main(ann).to_contain_text("west will not take part: its operator has refused the job: No ethics number")
    assert not list((rig.folder / "west").glob("*/audit.jsonl"))

    id_ = ann.url.rpartition("/")[2]
    ann.get_by_role("button", name="Resume this job").click()
    for site in ("south", "west"):
        consoles.decide(consoles.read(site, "Deaths"), "Approve")
    main(ann).to_contain_text("waits for north: its operator")

    north = consoles.read("north", "Deaths")
    shown = " ".join(rig.run("approve", "--out", "north").replace("\n    >", "").split())
    points = north.locator("section :is(h2, li, p)").all_inner_texts()
    assert len(points) > 20 and [point for point in points if point not in shown] == []
    consoles.home("north")
    tab_to(north, "Deaths"), north.keyboard.press("Enter"), north.wait_for_url("**/jobs/*")
    tab_to(north, "Your reason"), north.keyboard.type("Ethics 12"), north.keyboard.press("Shift+Tab")
    north.keyboard.type("Dr Doe\n")  # which must not decide
    tab_to(north, "Approve this job")
    assert not (rig.folder / "north/approvals" / f"{id_}.json").exists()
    north.keyboard.press("Enter")
    main(north).to_contain_text(re.compile(r"Approved\s+by Dr Doe on .*: Ethics 12"))

    ann.get_by_role("link", name="Download the results").click()
    with ann.expect_download() as download:
        ann.get_by_role("link", name="Download all").click()
    with zipfile.ZipFile(download.value.path()) as archive:
        assert json.loads(archive.read(f"{id_}/result.json")) == rig.result(f"jobs/{id_}")
    files = ann.url
    ann.get_by_role("link", name="report.html").click()
    expect(ann.locator("body")).to_contain_text(f"{rig.result(f'jobs/{id_}')['accuracy']:.1%}")
    outside = [f"{files}/{'..%2F' * depth}{rig.kits}/ann/key.pem" for depth in (0, 2, 9)]
    assert [ann.goto(url).status for url in outside] == [404] * 3

    until((rig.folder / "north" / id_ / "report.html").exists, rig.logs)
    north.get_by_role("link", name="Sent").click()
    lines = (rig.folder / "north" / id_ / "audit.jsonl").read_text().splitlines()
    main(north).to_contain_text(f"Deaths {len(lines)} messages", use_inner_text=True)
    north.get_by_role("link", name="Reports").click()
    north.get_by_role("link", name="Deaths").click()
    expect(north.get_by_role("heading", level=1)).to_contain_text("north")


def test_a_stranger_and_another_site_s_form_get_nowhere(consoles, tmp_path):
    id_, link = consoles.enqueue("Wanted"), consoles.links["north"]
    with consoles.context.browser.new_context() as elsewhere:
        stranger = elsewhere.new_page()
        for url in link.partition("?")[0], link[:-4], consoles.links["south"].partition("?")[0] + link[-51:]:
            assert stranger.goto(url).status == 403 and "Wanted" not in stranger.content()

    north = consoles.read("north", "Wanted")
    form = north.locator("form").evaluate("form => form.outerHTML").replace("/jobs/" + id_, north.url)
    (tmp_path / "index.html").write_text(f"<main>{form}</main>")  # even with the token, and the cookie
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as other:
        in_thread(other.serve_forever)
        north.goto(f"http://127.0.0.1:{other.server_port}/")
        consoles.decide(north, "Approve")
        main(north).to_contain_text("came from another web site")
        north.goto("about:blank")
        other.shutdown()
    assert not (consoles.rig.folder / "north/approvals" / f"{id_}.json").exists()


def test_markup_stays_text_and_a_page_that_has_changed_approves_nothing(consoles):
    rig, title = consoles.rig, f"</title>{MARKUP}"
    id_ = consoles.enqueue(title)
    north = consoles.read("north", title)
    main(north).to_contain_text(f"that it reads: age, {MARKUP}")
    main(north).to_contain_text("<script>alert(2)</script>")

    register = json.loads(before := (path := rig.kits / "server/sites.json").read_text())
    path.write_text(json.dumps(register | {"sites": [*SITES, MARKUP]}))  # no kit can have such a name
    try:
        until(
            lambda: (
                "onerror" in str(json.loads((rig.folder / f"north/offers/{id_}.json").read_text())["sites"])
            )
        )
        consoles.decide(north, "Approve")
        expect(north.get_by_role("alert")).to_contain_text("this page had changed")
        main(north).to_contain_text(f"together with {MARKUP}, south and west")
        assert not (rig.folder / "north/approvals" / f"{id_}.json").exists()
        ann = consoles.home(OPERATOR)
        expect(ann.get_by_label("Sites", exact=True)).to_contain_text(MARKUP)
        assert ann.locator("img").count() == north.locator("img").count() == 0
        north.get_by_role("link", name="Data").click()
        expect(north.get_by_role("cell", name=MARKUP)).to_be_visible()
        consoles.read(OPERATOR, title)
        tab_to(ann, "Cancel this job"), ann.keyboard.press("Enter")
        tab_to(ann, "Yes, cancel it"), ann.keyboard.press("Enter")
        main(ann).to_contain_text("ann cancelled it.")
    finally:
        path.write_text(before)


@pytest.mark.slow
def test_a_running_job_shows_its_curve_and_outlasts_the_server(consoles):
    rig = consoles.rig
    id_ = consoles.enqueue("Endless", rounds=100_000)
    for site in SITES:
        consoles.decide(consoles.read(site, "Endless"), "Approve")
    ann, north = consoles.read(OPERATOR, "Endless"), consoles.home("north")
    expect(ann.get_by_role("img", name="Accuracy so far")).to_be_visible()
    main(ann).to_contain_text(re.compile(r"round [\d,]+, .* left"))
    consoles.server.stop()
    main(ann).to_contain_text("No news from the server")
    main(north).to_contain_text("cannot reach the server")
    consoles.server = rig.stand()
    main(ann).not_to_contain_text("No news from the server")
    consoles.decide(consoles.read("north", "Endless"), "Refuse")
    assert "north will not take part" in rig.ended(id_, "failed")["reason"]
