"""`--policy` among real processes: who is told what, and what has left the site by then."""

import json

import pytest
from support.puppets import SITES

SUMMED = ["method.name=summed", "rounds=2"]


def ruled(rig, site, text, *flags):
    (rig.folder / f"{site}.toml").write_text(text)
    return rig.join(site, "--policy", f"{site}.toml", *flags)


def sent(rig, site):
    return [json.loads(line)["kind"] for line in (rig.folder / site / "audit.jsonl").read_text().splitlines()]


def test_a_job_is_refused_before_the_site_joins_and_the_server_hears_why(rig):
    server, site = rig.serve("method.name=fedavg"), ruled(rig, "site-0", "masked = true")
    assert site.wait() == 2 and "`masked` in site-0.toml" in site.log and "Traceback" not in site.log
    server.says("site-0 will not take part: its policy's rule `masked`")
    assert sent(rig, "site-0") == ["hello", "refusal"]
    flags = ["--kit", rig.kits / "site-0", "--server", rig.address, "--data", rig.file_of("site-0")]
    check = rig.command("check", *flags, "--policy", "site-0.toml")
    assert check.wait() == 2 and "FAILED   policy" in check.log


@pytest.mark.parametrize(
    ("rules", "settings"), [("masked = true", ["federation.quorum=2"]), ("min_sites = 4", [])]
)
def test_what_the_job_left_open_is_refused_once_it_is_known(rig, rules, settings):
    server, site = rig.serve(*SUMMED, *settings), ruled(rig, "site-0", rules)
    for other in SITES[1:]:
        rig.join(other)
    rule = f"`{rules.split()[0]}`"
    assert site.wait() == 2 and rule in site.log
    server.says(rule)
    assert not [kind for kind in sent(rig, "site-0") if kind.startswith("train")]


@pytest.mark.slow
def test_a_forbidden_column_must_be_set_aside(own_rig):
    rig = own_rig
    (rig.data / "job.toml").write_text('rounds = 2\n[data]\nlabel = "y"\n')
    rows = "".join(f"{i % 7},{1000 + i % 5},{i % 2}\n" for i in range(60))
    (rig.folder / "rows.csv").write_text(f"x,Postcode,y\n{rows}")
    rules = 'never = ["postcode"]\nmasked = true'
    server = rig.serve()
    for site in [ruled(rig, name, rules, "--data", "rows.csv") for name in SITES]:
        assert site.wait() == 2 and "`never`" in site.log
    assert server.wait() == 1 and "`never`" in server.log and "query.sum" not in sent(rig, "site-0")
    again = [ruled(rig, name, rules, "--data", "rows.csv", "--out", f"{name}-b") for name in SITES]
    rig.succeed(rig.serve("data.ignore=postcode", out="second"), *again)
