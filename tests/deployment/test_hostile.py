"""Hand-written hostile ClientApps against a real server: the site is named, and the run goes on."""

from types import SimpleNamespace

import pytest
from support.federation import RawSite
from support.liars import BAD_UPDATES, SECRET, Bad, Claims, each_bad_update, far_off
from support.puppets import SITES, When, held_at, puppet, release

from unskew.kits.kit import load_kit
from unskew.protos.requests import Kind

slow = pytest.mark.slow


@pytest.mark.parametrize(
    "rule",
    [
        [],
        pytest.param(["method.rule=median", "method.tolerate=1"], marks=slow),
        pytest.param(["method.rule=trimmed-mean", "method.tolerate=1"], marks=slow),
    ],
    ids=["mean", "median", "trimmed-mean"],
)
def test_no_bad_update_touches_the_model(rig4, rule):
    rig, settings = rig4, ["method.name=fedavg", f"rounds={len(BAD_UPDATES)}", *rule]
    server = rig.serve(*settings)
    puppet(rig, "site-3", each_bad_update)
    rig.succeed(server, *map(rig.join, SITES))
    for (name, (_, cause)), line in zip(BAD_UPDATES.items(), rig.metrics(), strict=True):
        assert (line["sites"], list(line["rejected"])) == (SITES, ["site-3"]), name
        assert cause in line["causes"]["site-3"], name
    assert rig.result()["rejected"] == {"site-3": len(BAD_UPDATES)}
    assert rig.result()["accuracy"] > 0.6
    assert SECRET not in server.log + str(rig.metrics()) and "\x1b" not in server.log


@pytest.mark.parametrize(
    ("method", "script"),
    [
        ("fedavg", When(Claims({"size": 10**15}), kind=Kind.BRIEF, always=True)),
        ("fedavg", When(Claims({}, b"\x08junk" * 99), step="contribute")),
        *(
            pytest.param(method, script, marks=slow)
            for method, script in [
                ("fedavg", When(Claims({"size": -3}), kind=Kind.BRIEF, always=True)),
                ("fedavg", When(Claims({}, b"\xff"), step="hello")),
                ("fedavg", When(Claims({}), step="open")),
                ("fedavg", When(Claims({"schema": "{}"}), kind=Kind.TOTALS)),
                ("fedavg", When(Bad("raises"), kind=Kind.HELLO)),
                ("fedavg", When(Claims({"score": 7}), kind=Kind.FINISH)),
                ("fedwcm", When(Claims({"score": 1e9}), kind=Kind.BRIEF, always=True)),
                ("stratify", When(Claims({"classes": [3, 99]}), kind=Kind.BRIEF, always=True)),
                ("stratify", When(Claims({"served": [10**6]}), kind=Kind.GRADIENT)),
                ("stratify", When(Bad("nan"), kind=Kind.GRADIENT)),
                ("scaffold", When(Bad("nan"), kind=Kind.EPOCHS)),
                ("wola", When(Bad("inf"), kind=Kind.GRADIENT)),
                ("strata", When(Bad("wrong size"), kind=Kind.GRADIENT)),
                ("sfl", When(Bad("nan"), kind=Kind.EPOCHS)),
            ]
        ),
    ],
)
def test_a_lie_at_any_stage_is_named(rig4, method, script):
    server = rig4.serve(f"method.name={method}", "rounds=5")
    puppet(rig4, "site-3", script)
    rig4.succeed(server, *map(rig4.join, SITES))
    assert list(rig4.result()["rejected"]) == ["site-3"] and "Rejected site-3" in server.log
    assert rig4.result()["rounds"] == 5


@slow
def test_a_well_formed_lie_is_left_to_the_rule(rig4):
    server = rig4.serve("method.name=fedavg", "method.tolerate=1", "rounds=20")
    puppet(rig4, "site-3", When(far_off, kind=Kind.EPOCHS, always=True))
    rig4.succeed(server, *map(rig4.join, SITES))
    assert rig4.result()["accuracy"] > 0.6


def test_when_every_site_fails_the_server_names_them_and_stops(rig):
    server = rig.serve("method.name=fedavg", "rounds=5")
    for site in SITES:
        puppet(rig, site, When(Bad("raises"), kind=Kind.EPOCHS, always=True))
    assert server.wait() == 1
    assert "No usable update in round 1. site-0, site-1, site-2: ValueError" in server.log
    assert SECRET not in server.log and not (rig.folder / "run/result.json").exists()


@slow
def test_a_census_left_with_too_few_sites_stops_everyone_with_the_cause(rig):
    parties = [rig.serve("method.name=fedavg"), rig.join("site-0"), rig.join("site-1")]
    puppet(rig, "site-2", When(Claims({}, b"junk"), step="contribute"))
    for party in parties:
        assert party.wait() == 1 and "site-2 was rejected" in party.log and "Traceback" not in party.log
        assert party.log.splitlines()[-1].count("site-2") == 1


@slow
def test_a_site_without_rows_is_named_and_skipped(rig4, tmp_path):
    (empty := tmp_path / "empty.csv").write_text("age,label\n")
    server, broken = rig4.serve("method.name=fedavg", "rounds=2"), rig4.join("site-3", "--data", empty)
    rig4.succeed(server, *map(rig4.join, SITES))
    assert broken.wait() == 2 and "empty.csv" in broken.log
    assert list(rig4.result()["rejected"]) == ["site-3"] and "empty.csv" not in server.log


@slow
def test_with_no_rows_anywhere_the_server_stops_and_names_the_sites(rig, tmp_path):
    (empty := tmp_path / "empty.csv").write_text("age,label\n")
    server, sites = rig.serve("method.name=fedavg"), [rig.join(site, "--data", empty) for site in SITES]
    assert [party.wait() for party in (server, *sites)] == [1, 2, 2, 2]
    assert "No site can take part. site-0, site-1, site-2" in server.log


@slow
def test_a_breach_of_the_protocol_outside_any_reply_is_named_too(rig4):
    server, sites, holder = held_at(rig4, ["method.name=fedavg", "rounds=5", "federation.sites=3"])
    federation = SimpleNamespace(address=rig4.address, kit=lambda name: load_kit(rig4.kits / name, "site"))
    with RawSite(federation, "site-3") as raw:
        raw.join().send(b"\xff not a frame")
        server.says("Dropped site-3")
    release(rig4, holder)
    rig4.succeed(server, *sites.values())
    assert rig4.result()["rejected"] == {"site-3": 1}


@slow
def test_a_latecomer_cannot_spend_the_budget_with_a_claim(rig4):
    settings = ["method.name=fedavg", "passes=12", "federation.sites=3"]
    server, sites, holder = held_at(rig4, settings, round=2)
    puppet(rig4, "site-3", When(Claims({"size": 30_000, "samples": 30_000}), always=True))
    server.says("site-3 joined")
    release(rig4, holder)
    rig4.succeed(server, *sites.values())
    assert "site-3" in rig4.metrics()[2]["sites"] and rig4.result()["rounds"] >= 6
