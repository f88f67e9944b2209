"""A standing server and standing sites, used through the commands."""

import json
import os
import re
import resource
import signal
import sys

import numpy as np
import pytest
from rig import until
from support import hub_models
from support.puppets import SITES

import unskew
from unskew.kits.provision import provision
from unskew.server.standing.runner import MOST_CRASHES

slow = pytest.mark.slow
QUICK = ("method.name=fedavg", "rounds=2")
ENDLESS = ("method.name=fedavg", "rounds=1000000")


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def offline():
    os.environ["HF_HUB_OFFLINE"] = "1"


def waiting_at(rig, site):
    """What `approve` lists, once it lists something."""
    return until(lambda: "To approve" in (said := rig.run("approve", "--out", site)) and said, rig.logs)


def held_for(rig, id_, site, cause):
    job = rig.when(id_, lambda job: cause in job["waits_for"].get(site, ""))
    assert job["state"] == "waiting", job
    return job


def test_from_submission_to_model_and_on_to_the_next_job(standing):
    rig = standing()
    parties = [rig.stand(), rig.site("site-0"), rig.site("site-1"), rig.join("site-2", "--stay")]
    first, second, third = rig.submit(*QUICK), rig.enqueue(*QUICK), rig.enqueue(*QUICK)

    # With no policy, a site sends nothing of a job until its operator has approved that one.
    held_for(rig, first, "site-2", "yet to approve")
    rig.succeed(shown := rig.operate("status"))
    assert "waits for site-2: its operator has yet to approve the job" in shown.log
    assert re.search(f"{second} +queued", shown.log) and not (rig.folder / "site-2" / first).exists()
    hash_ = rig.status(first)["hashes"][0]
    assert hash_ in rig.run("explain", rig.data / "job.toml", *(f"--set={key}" for key in QUICK))
    assert f"Job {first}, from ann\nJob hash: {hash_}" in waiting_at(rig, "site-2")
    assert rig.command("approve", "0" * 32, "--out", "site-2").wait() == 2
    rig.run("approve", hash_, "--out", "site-2")
    assert rig.ended(first)["scores"]["accuracy"] == rig.result(f"jobs/{first}")["accuracy"]

    held_for(rig, second, "site-2", "yet to approve")
    assert rig.operate("fetch", second, "--out", "early").wait() == 2 and not (rig.folder / "early").exists()
    rig.succeed(rig.operate("cancel", second))
    rig.run("approve", third, "--refuse", "--out", "site-2")
    assert "site-2 will not take part: its operator has refused" in rig.ended(third, "failed")["reason"]

    rig.succeed(rig.operate("fetch", first, "--out", "fetched"))
    rig.simulate(*QUICK)
    assert rig.gap("fetched", "simulated") == rig.gap(f"site-2/{first}", "simulated") == 0
    assert (rig.folder / "fetched/report.html").exists() and not (rig.folder / "fetched/checkpoint").exists()
    rig.succeed(shown := rig.operate("status", "--json"))
    report = json.loads(shown.log)
    assert [job["state"] for job in report["jobs"]] == ["done", "cancelled", "failed"]
    assert [(site["name"], site["connected"]) for site in report["sites"]] == [(site, True) for site in SITES]
    done = [line for line in lines(rig.folder / "jobs/audit.jsonl") if "job" in line]
    assert [(line["operator"], line["action"], line["job"]) for line in done] == [
        *(("ann", "submit", id_) for id_ in (first, second, third)),
        *(("ann", "cancel", second), ("ann", "fetch", first)),
    ]
    assert parties[1].log.count("Standing by") == 1 and "--accept" not in parties[1].log
    assert [party.stop(signal.SIGTERM) for party in parties] == [130] * 4
    assert not any("Traceback" in party.log for party in parties)


@slow
def test_a_running_job_shows_its_pace_and_ends_when_cancelled_or_refused(standing):
    rig = standing()
    server, sites = rig.stand(), [rig.site(site) for site in SITES]
    cancelled, refused, last = (
        rig.enqueue(*ENDLESS, "evaluate_every=2"),
        rig.enqueue(*ENDLESS),
        rig.enqueue(*QUICK),
    )
    job = rig.when(cancelled, lambda job: job.get("seconds_left") and job["scores"])
    assert job["state"] == "running" and job["slowest"] in SITES and 0 < job["scores"]["accuracy"] <= 1
    sites[1].stop()
    rig.when(cancelled, lambda job: job["waits_for"] == {"site-1": "it is not connected"})
    sites[1] = rig.site("site-1")
    rig.remote.cancel(cancelled)
    rig.when(refused, lambda job: job.get("round"))
    rig.policy("site-0", masked=True)
    assert "site-0 will not take part: its policy's rule `masked`" in rig.ended(refused, "failed")["reason"]
    rig.ended(last, "failed")
    rig.policy("site-0")
    follower = rig.operate("submit", rig.data / "job.toml", *(f"--set={key}" for key in QUICK), "--wait")
    assert follower.wait() == 0 and "is done: accuracy" in follower.log, rig.logs()
    assert all(party.alive and "Traceback" not in party.log for party in (server, *sites))


@slow
def test_each_job_reads_the_file_afresh_and_a_bad_one_fails_only_that_job(standing):
    rig = standing()
    parties = [rig.stand(), *map(rig.site, SITES)]
    rig.ended(first := rig.enqueue(*QUICK))
    file = rig.file_of("site-1")
    arrays = dict(np.load(file))
    file.write_text("not arrays")
    assert "site-1" in rig.ended(rig.enqueue(*QUICK), "failed")["reason"]
    np.savez(file, **{key: value[:-10] if key in "xy" else value for key, value in arrays.items()})
    rig.ended(third := rig.enqueue(*QUICK))
    before, after = (
        json.loads((rig.folder / "jobs" / id_ / "run.json").read_text()) for id_ in (first, third)
    )
    assert sum(before["counts"]) - sum(after["counts"]) == 10
    assert all(party.alive for party in parties)


@slow
def test_weights_and_a_test_set_travel_and_a_comparison_is_one_job(standing):
    rig = standing()
    rig.stand(), [rig.site(site) for site in SITES]
    rig.simulate(*QUICK, out="earlier")
    warm = (*QUICK, f"model.weights={rig.folder / 'earlier'}")
    rig.ended(id_ := rig.submit(*warm))
    rig.simulate(*warm)
    assert rig.gap(f"jobs/{id_}", "simulated") == 0
    assert rig.result(f"jobs/{id_}")["accuracy"] == rig.result("simulated")["accuracy"]
    assert not (rig.folder / "jobs/queue" / id_ / "inputs").exists()

    rig.policy("site-0", masked=True)
    masked = "fedavg:privacy.secure_aggregation=true"
    id_ = rig.submit("rounds=2", more=("--methods", f"scaffold,{masked}", "--seeds", "2"))
    assert "Not ranked, for want of a score on every seed: scaffold" in rig.ended(id_)["reason"]
    rig.succeed(rig.operate("fetch", id_, "--out", "compared"))
    methods = json.loads((rig.folder / "compared/compare.json").read_text())["methods"]
    assert methods[masked]["accuracy"][0] == pytest.approx(rig.result("earlier")["accuracy"], abs=0.005)
    assert "rule `masked`" in methods["scaffold"]["errors"][0]
    assert (rig.folder / "compared/report.html").exists()
    assert (rig.folder / "site-0" / id_ / methods[masked]["runs"][1] / "model.json").exists()


@slow
def test_a_finished_model_is_scored_and_a_site_s_own_scores_stay_with_it(standing):
    rig = standing()
    rig.stand(), rig.site("site-0"), rig.site("site-1"), rig.site("site-2", approve=True)
    rig.simulate(*QUICK, out="model")
    model, files = unskew.load(rig.folder / "model"), [dict(np.load(rig.file_of(site))) for site in SITES]
    pooled = model.evaluate(*(np.concatenate([file[key] for file in files]) for key in "xy"))
    own = model.evaluate(rig.file_of("site-2"))

    def scored(*flags, sites=()):
        id_ = rig.submit(more=("--evaluate", "model", *sites))
        assert "trains nothing" in waiting_at(rig, "site-2")
        rig.run("approve", id_, "--out", "site-2", *flags)
        rig.ended(id_)
        assert rig.result(f"site-2/{id_}")["here"]["confusion"] == own["confusion"]
        return rig.result(f"jobs/{id_}")

    def is_pooled(result):
        """The guard leaves the accuracy exact, and blurs each count by a row or two."""
        blur = np.abs(np.subtract(result["confusion"], pooled["confusion"]))
        return result["accuracy"] == pytest.approx(pooled["accuracy"]) and blur.mean() < 2

    result = scored()
    assert is_pooled(result) and result["by_site"] == {}
    result = scored("--share-scores")
    assert is_pooled(result) and list(result["by_site"]) == ["site-2"]
    assert result["by_site"]["site-2"]["accuracy"] == pytest.approx(own["accuracy"], abs=1e-4)
    result = scored(sites=("--sites", "site-2"))
    assert result["accuracy"] is None and result["by_site"] == {} and "confusion" not in result
    assert "performance" not in result

    # One new row: two pooled losses would differ by just its own.
    grown = {key: np.concatenate([files[0][key], files[1][key][:1]]) for key in "xy"}
    np.savez(rig.file_of("site-0"), **files[0] | grown)
    assert scored()["rows"] == pooled["rows"]


@slow
def test_scoring_says_why_one_site_that_keeps_its_scores_leaves_no_pooled_ones(standing):
    rig = standing()
    (
        rig.stand(),
        rig.site("site-0", "--share-scores"),
        rig.site("site-1", "--share-scores"),
        rig.site("site-2"),
    )
    rig.ended(trained := rig.enqueue(*QUICK))
    reason = rig.ended(rig.submit(more=("--evaluate", trained)))["reason"]
    assert "site-2 alone keeps its scores" in reason and "--min-sites" not in reason
    rig.ended(rig.submit(more=("--evaluate", "1", "--sites", "site-2")))


@slow
def test_one_job_commands_and_standing_ones_work_together(standing):
    rig = standing()
    sites = [rig.site("site-0"), rig.site("site-1")]
    rig.succeed(rig.serve(*QUICK), rig.join("site-2", "--out", "once"))
    rig.stand()
    flags = ["--kit", rig.kits / "site-2", "--server", rig.address, "--data", rig.file_of("site-2")]
    assert "the server has no job" in rig.run("check", *flags)
    visitor = rig.join("site-2", "--out", "again")
    rig.ended(id_ := rig.enqueue(*QUICK))
    rig.succeed(visitor)
    assert rig.gap("run", f"jobs/{id_}") == rig.gap("once", "again") == 0 and all(
        site.alive for site in sites
    )


@slow
def test_the_ledger_holds_from_job_to_job(standing):
    rig, classes = standing(), json.dumps([str(digit) for digit in range(10)])
    private = ("privacy.epsilon=2", f"data.classes={classes}", "rounds=2", "train={}")
    rig.stand(), rig.site("site-0", epsilon=3.0, approve=True), rig.site("site-1"), rig.site("site-2")
    first, second, plain = rig.enqueue(*private), rig.enqueue(*private), rig.enqueue(*QUICK)
    assert "Its limit is 3, of which 1 would be left" in waiting_at(rig, "site-0")
    rig.run("approve", first, "--out", "site-0")
    rig.ended(first)
    assert "would bring the total epsilon to 4" in rig.ended(second, "failed")["reason"]
    assert "the job has no privacy.epsilon" in rig.ended(plain, "failed")["reason"]


def test_a_site_that_cannot_take_part_costs_the_others_no_budget(standing):
    rig = standing()
    (rig.data / "job.toml").write_text('[data]\nlabel = "y"\n[privacy]\nepsilon = 3.0\n')
    for site in SITES:
        rig.file_of(site).unlink()
        (rig.data / f"{site}.csv").write_text("x,postcode,y\n" + "1,p,no\n2,q,yes\n" * 50)
    rig.stand(), rig.site("site-0", epsilon=4.0), rig.site("site-1", epsilon=4.0)
    rig.site("site-2", epsilon=4.0, never=["postcode"])
    refused = rig.ended(rig.enqueue(), "failed")
    assert "rule `never`" in refused["reason"] and not refused["started"]
    rig.file_of("site-2").write_text("x,postcode\n1,p\n")
    assert "site-2" in rig.ended(rig.enqueue('data.ignore=["postcode"]'), "failed")["reason"]
    assert not any(json.loads(path.read_text())["runs"] for path in rig.folder.glob("policies/*/spent.json"))


@slow
def test_a_job_uses_the_kits_on_disk_even_if_they_change_while_it_waits(standing):
    rig = standing()
    server, early = rig.stand(), [rig.site("site-0"), rig.site("site-1")]
    id_ = rig.enqueue(*QUICK)
    for site in early:
        site.says("Connected to")
    provision(rig.kits, rotate=True)
    rig.site("site-2")  # which has only the new secrets
    rig.ended(id_)
    assert rig.metrics(f"jobs/{id_}")[-1]["sites"] == list(SITES)

    provision(rig.kits, renew=True)
    (manifest := rig.kits / "site-0/kit.json").rename(rig.folder / "aside")
    held_for(rig, id_ := rig.enqueue(*QUICK), "site-0", "its kit cannot be read")
    (rig.folder / "aside").rename(manifest)
    rig.ended(id_)
    assert [site.log.count("The kit has been replaced") for site in early] == [2, 2]
    assert "Restart the server" in server.log and "Traceback" not in rig.logs()


@slow
def test_a_server_without_the_hub_uses_its_own_copy_of_a_model(standing):
    rig = standing()
    allow = f"hf:acme/enc={hub_models.tiny_bert(rig.folder / 'copy')}"
    (rig.data / "job.toml").write_text('[data]\ntext = "text"\nlabel = "topic"\n')
    flags = ["--kit", rig.kits / "server", "--listen", rig.address, "--out", "jobs", "--device=cpu"]
    rig.command("serve", "--stay", *flags, "--allow", allow, before=offline).says("Listening on")
    for seed, site in enumerate(SITES):
        rig.file_of(site).unlink()
        hub_models.notes(rig.data / f"{site}.csv", 30, seed)
        rig.site(site, "--allow", allow)
    with pytest.raises(unskew.errors.InputError, match="does not allow"):
        rig.enqueue("model.name=hf:acme/en")
    rig.ended(rig.enqueue(*QUICK, "model.name=hf:acme/enc"))


@slow
def test_neither_a_job_that_kills_the_server_nor_a_damaged_record_blocks_the_queue(standing):
    rig = standing()
    (rig.folder / "net.py").write_text("import os\nos._exit(9)\n")
    server = rig.stand("--allow", "net:build")
    damaged, deadly, last = rig.enqueue(*QUICK), rig.enqueue("model.name=net:build"), rig.enqueue(*QUICK)
    server.stop()
    (rig.folder / "jobs/queue" / damaged / "job.json").write_text("{")
    for _ in range(MOST_CRASHES):
        assert rig.stand("--allow", "net:build").wait() == 9
    rig.stand("--allow", "net:build")
    assert "The server died 20 times" in rig.ended(deadly, "failed")["reason"]
    assert "cannot be read" in rig.ended(damaged, "failed")["reason"]
    assert rig.when(last, lambda job: job["waits_for"])["state"] == "waiting"


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="sets another process's limits")
def test_a_job_waits_out_a_full_disk_at_the_server_and_at_a_site(standing):
    rig, unlimited = standing(), resource.RLIM_INFINITY
    server, (site, *_) = rig.stand(), [rig.site(site) for site in SITES]
    for party in server, site:  # too small for the model, and large enough for the logs
        resource.prlimit(party.pid, resource.RLIMIT_FSIZE, (150_000, unlimited))
    id_ = rig.enqueue(*QUICK, "model.name=mlp")
    for name, party in ("server", server), ("site-0", site):
        held_for(rig, id_, name, "cannot write to its disk")
        resource.prlimit(party.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
    rig.ended(id_)
    assert rig.gap(f"jobs/{id_}", f"site-0/{id_}") == 0
