"""Only the right person gets in, to only the pages, and decides only what was on the screen."""

import http.client
import re
import socket
import ssl
from functools import partial

import pytest
from support.consoles import client_of, console
from support.site_folders import CELLS, SiteFolder, offer
from typer.testing import CliRunner

from unskew.cli import build_app
from unskew.client.guards.audit import Audit
from unskew.console.listening import Tls, listening
from unskew.console.site import MENU, site_app
from unskew.errors import InputError
from unskew.kits.provision import provision

JOB, DIED = "/jobs/0002-abcd", "data.label=died"
REPORT = "/runs/0001/report.html"


@pytest.fixture
def site(tmp_path):
    site = SiteFolder(tmp_path / "jobs")
    site.review.judge([offer(DIED)])
    Audit(site.out / "0001/audit.jsonl").record("sum", [b"12345"])
    (site.out / "0001/report.html").write_text("<h1>Report</h1>")
    return site


@pytest.fixture
def access(site):
    with console(partial(site_app, site.out)) as access:
        yield access


@pytest.fixture
def client(access):
    with client_of(access) as client:
        yield client


def filled_in(client, **changes):
    hidden = dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', client.get(JOB).text))
    form = hidden | {"name": "Dr Roe", "reason": "Ethics 12", "verdict": "approve"} | changes
    return {key: value for key, value in form.items() if value is not None}


def test_without_the_secret_nothing_is_shown_or_done(site, access, client):
    with client_of(access, signed_in=False) as stranger:
        paths = [
            *MENU.values(),
            JOB,
            REPORT,
            "/live.js",
            "/docs",
            "/?secret=",
            "/?secret=é",
            "/?secret=wrong",
        ]
        answers = [*map(stranger.get, paths), stranger.post(JOB, data=filled_in(client))]
        answers.append(stranger.post(f"{JOB}?secret={access.secret}", data=filled_in(client)))
        for guess in ("", "wrong", access.secret, access.token):
            answers.append(stranger.get("/", headers={"Cookie": f"unskew-{access.port}={guess}"}))
    assert {answer.status_code for answer in answers} == {403} and not stranger.cookies
    assert not any(word in answer.text for answer in answers for word in ("site a", access.token))
    assert site.approvals.answers() == []


def test_the_secret_becomes_a_cookie_that_no_script_or_other_site_gets(access, client):
    answer = client.get(access.link)
    assert answer.headers["location"] == "/" and access.secret not in answer.headers["set-cookie"]
    assert "HttpOnly" in answer.headers["set-cookie"] and "SameSite=strict" in answer.headers["set-cookie"]
    assert client.get("/").headers["cache-control"] == "no-store"


@pytest.mark.parametrize(
    "host", ["evil.example", "127.0.0.1.evil.example:80", "localhost:80@evil.example", ""]
)
def test_other_host_names_are_refused_even_with_the_secret(access, client, host):
    assert {client.get(path, headers={"Host": host}).status_code for path in ("/", access.link)} == {403}
    assert client.get("/", headers={"Host": "localhost:9"}).status_code == 200  # as through a tunnel


def test_a_change_needs_a_post_from_its_own_page_with_its_token(site, access, client):
    form, origins = filled_in(client), ("https://evil.example", "null", f"http://127.0.0.1:{access.port + 1}")
    refused = [client.post(JOB, data=form, headers={"Origin": origin}) for origin in origins]
    refused += [
        client.post(JOB, data=form, headers={"Sec-Fetch-Site": s}) for s in ("cross-site", "same-site")
    ]
    refused += [client.post(JOB, data=filled_in(client, token=token)) for token in (None, "", "wrong", "é")]
    assert {answer.status_code for answer in refused} == {403}
    assert client.put(JOB, data=form).status_code == 405 and client.get(JOB, params=form).status_code == 200
    assert client.post(JOB, data=form | {"reason": "x" * 5_000_000}).status_code == 413
    assert site.approvals.answers() == []
    assert client.post(JOB, data=form, headers={"Origin": str(client.base_url)}).status_code == 303
    (answer,) = site.approvals.answers()
    assert (answer.name, answer.reason, answer.refused) == ("Dr Roe", "Ethics 12", False)


@pytest.mark.parametrize("lacking", [{"name": " "}, {"reason": None}, {"verdict": None}, {"seen": None}])
def test_a_decision_needs_a_name_and_a_reason(site, client, lacking):
    assert client.post(JOB, data=filled_in(client, **lacking)).status_code == 400
    assert site.approvals.answers() == []


@pytest.mark.parametrize(
    "now",
    [
        [offer(DIED, "rounds=9")],
        [offer(DIED, sites="abcd")],
        [offer(DIED, operator="bob")],
        [offer(DIED), offer(DIED, "seed=1", key="0002-abcd.2")],
        [offer(DIED, key="0003")],
    ],
    ids=["job", "sites", "operator", "runs", "gone"],
)
def test_an_approval_is_for_exactly_the_job_on_the_screen(site, client, now):
    form = filled_in(client)
    site.review.judge(now)
    assert client.post(JOB, data=form).status_code == 409 and site.approvals.answers() == []


def test_nor_does_an_old_page_undo_a_colleague_s_refusal(site, client):
    form = filled_in(client)
    client.post(JOB, data=form | {"verdict": "refuse"})
    assert client.post(JOB, data=form).status_code == 409 and site.approvals.answers()[0].refused


def test_no_path_leads_out_of_the_folder_or_to_a_key(site, access, client):
    (site.out / "0001/state").mkdir()
    (site.out / "0003").mkdir()
    for path in ("0001/state/keys", "0001/result.json", "../report.html"):
        (site.out / path).write_text("private")
    (site.out / "0003/report.html").symlink_to(site.out.parent / "report.html")
    (site.out / "0004").symlink_to(site.out.parent)
    paths = [
        "0001/state/keys",
        "0001/state%2Fkeys",
        "0001/result.json",
        "0003/report.html",
        "0004/report.html",
    ]
    paths += ["../report.html", "%2E%2E/report.html", "0001/..%2F..%2Freport.html", "0001/%00"]
    for path in paths:
        link = http.client.HTTPConnection("127.0.0.1", access.port)  # which sends dots as they stand
        link.request("GET", f"/runs/{path}", headers={"Cookie": f"unskew-{access.port}={access.session}"})
        answer = link.getresponse()
        assert answer.status == 404 and b"private" not in answer.read(), path
        link.close()
    assert client.get(REPORT).headers["content-security-policy"].startswith("sandbox;")


def test_no_page_shows_a_row_or_loads_anything_from_outside(access, client):
    for path in (*MENU.values(), JOB):
        answer = client.get(path)
        assert answer.status_code == 200 and "default-src 'none'" in answer.headers["content-security-policy"]
        assert not any(word in answer.text for word in (*CELLS, access.secret, access.session, "//")), path
    assert "creatinine" in client.get("/data").text and "1 message, 5 B" in client.get("/sent").text


def test_it_listens_beyond_loopback_only_with_tls(site):
    with pytest.raises(InputError, match="needs TLS"), listening("0.0.0.0", 0, None):
        pass
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, problem in [
            (["--tls-cert", "cert.pem"], "together"),
            (["--tls-cert", __file__, "--tls-key", __file__], "not a certificate"),
            (["--port", str(taken.getsockname()[1])], "another --listen or --port"),
        ]:
            with pytest.raises(InputError, match=problem):
                CliRunner().invoke(
                    build_app(), ["console", f"--out={site.out}", *flags], catch_exceptions=False
                )


def test_under_tls_it_answers_to_the_certificate_s_names(site, tmp_path):
    provision(kits := tmp_path / "kits", "127.0.0.1", ["a"])
    tls = Tls(kits / "server/cert.pem", kits / "server/key.pem")
    trust = ssl.create_default_context(cafile=kits / "server/ca.pem")
    with console(partial(site_app, site.out), tls=tls) as access, client_of(access, verify=trust) as client:
        assert access.link.startswith("https://127.0.0.1:")
        assert "Secure" in client.get(access.link).headers["set-cookie"]
        assert client.get("/").status_code == 200
        assert client.get("/", headers={"Host": "other.example"}).status_code == 403
