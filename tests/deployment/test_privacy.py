"""What reaches the server, and what a site's operator can refuse."""

import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from rig import Rig, free_port, until
from support.liars import Bad, recording
from support.puppets import SITES, When, die, held_at, puppet, release

from unskew.protos.requests import Kind
from unskew.queries import MeanUpdate, Scores

slow = pytest.mark.slow
SECURE = "privacy.secure_aggregation=true"
FEDAVG = ["method.name=fedavg", "rounds=3"]
NAMES = ["glioblastoma", "meningioma", "schwannoma"]
SCALED = """import torch
from torch import nn


class Times(nn.Module):
    def forward(self, x):
        return 25 * x


def build(input_shape, n_classes):
    return nn.Sequential(nn.Flatten(), Times(), nn.BatchNorm1d(64, momentum=1.0), nn.Linear(64, n_classes))
"""


def without_test_set(rig, tmp_path):
    """The same sites, scored on the rows that they hold back."""
    rig.data = shutil.copytree(rig.data, tmp_path / "untested")
    (rig.data / "job.toml").write_text('[model]\nname = "linear"\n')


def test_a_blind_server_sees_no_name_and_only_sites_can_predict(rig, tmp_path):
    rig.data, rng = tmp_path / "tables", np.random.default_rng(0)
    rig.data.mkdir()
    (rig.data / "job.toml").write_text('[data]\nlabel = "histology"\n[model]\nname = "linear"\n')
    for number, site in enumerate(SITES):
        rows = [
            f"{5 * c + rng.normal():.3f},{rng.choice(['frontal', 'temporal'])},{NAMES[c]}"
            for c in [number, (number + 1) % 3] * 30
        ]
        (rig.data / f"{site}.csv").write_text("\n".join(["diameter,lobe_name,histology", *rows]))
    server = rig.serve(
        "method.name=stratify",
        "passes=10",
        "train.lr=0.2",
        "train.batch_size=24",
        "privacy.blind_server=true",
    )
    puppet(rig, "site-2", recording)
    rig.succeed(server, rig.join("site-0"), rig.join("site-1"))

    files = [path for path in (rig.folder / "run").rglob("*") if path.is_file()]
    seen = b"".join([server.log.encode(), *(path.read_bytes() for path in [*files, rig.folder / "uploads"])])
    assert not [word for word in [*NAMES, "frontal", "diameter", "lobe_name"] if word.encode() in seen]
    assert rig.result()["accuracy"] > 0.8 and len(rig.result()["recall"]) == 3
    predicted = rig.run("predict", "site-0", rig.file_of("site-1"))
    assert predicted.count("meningioma") > 20 and predicted.count("schwannoma") > 20
    refused = rig.command("predict", "run", rig.file_of("site-1"))
    assert refused.wait() == 2 and "blind" in refused.log


@pytest.mark.slow
def test_secure_aggregation_gives_the_plain_mean_even_of_a_variance_of_500(own_rig):
    rig = own_rig
    (rig.folder / "scaled.py").write_text(SCALED)
    shutil.copy(rig.folder / "scaled.py", rig.data)
    settings = [*FEDAVG, "model.name=scaled:build"]
    rig.succeed(rig.serve(*settings, SECURE), *(rig.join(site, "--allow=scaled:build") for site in SITES))
    plain = [rig.join(site, "--allow=scaled:build", f"--out=plain-{site}") for site in SITES[1:]]
    server, careful = rig.serve(*settings, out="plain"), rig.join("site-0", "--out=careful")
    assert careful.wait() == 2 and "--allow scaled:build" in careful.log
    rig.succeed(server, rig.join("site-0", "--allow=scaled:build", "--out=careful"), *plain)

    masked, clear = (
        safetensors.numpy.load_file(rig.folder / out / "model.safetensors") for out in ("run", "plain")
    )
    assert masked["2.running_var"].max() > 500
    for key in clear:
        np.testing.assert_allclose(masked[key], clear[key], rtol=1e-5, atol=1e-5)
    sizes = re.findall(r'"train.epochs", "bytes": (\d+)', (rig.folder / "site-0/audit.jsonl").read_text())
    assert len(sizes) == 3 and max(map(int, sizes)) < 650  # no update in clear


@slow
def test_secure_aggregation_gives_the_plain_mean_beside_a_site_of_a_million_rows(rig, tmp_path):
    rig.data, rng = tmp_path / "lopsided", np.random.default_rng(0)
    rig.data.mkdir()
    (rig.data / "job.toml").write_text(
        '[model]\nname = "linear"\n[train]\nbatch_size = 50000\n[privacy]\nguard = false\n'
    )
    for site, rows in zip(SITES, (1_250_000, 20, 20), strict=True):  # a fifth is held back
        x = rng.normal(size=(rows, 2)).astype(np.float32)
        np.savez(rig.data / f"{site}.npz", x=x, y=(x[:, 0] > 0).astype(np.int64))
    for out, more in ("masked", [SECURE]), ("plain", []):
        server = rig.serve(*FEDAVG, *more, out=out)
        rig.succeed(server, *(rig.join(site, f"--out={out}.{site}") for site in SITES))
        assert [line["sites"] for line in rig.metrics(out)] == [SITES] * 3
    assert rig.gap("masked", "plain") < 1e-5


def without_tenseal():
    sys.modules["tenseal"] = None


@slow
def test_without_tenseal_a_party_stops_and_nothing_goes_in_clear(rig4):
    rig = rig4
    bare = rig.join("site-3", before=without_tenseal)
    assert bare.wait() == 2 and "pip install tenseal" in bare.log
    assert not (rig.folder / "site-3/audit.jsonl").exists()

    server = rig.serve(*FEDAVG, "federation.sites=3", out="bare", before=without_tenseal)
    assert server.wait() == 2 and "pip install tenseal" in server.log and not rig.metrics("bare")


@pytest.mark.parametrize("step", ["contribute", pytest.param("release", marks=slow)])
def test_after_a_drop_out_the_others_mask_again(rig4, tmp_path, homes, step):
    settings = [*FEDAVG, "federation.quorum=3", "federation.deadline=2"]
    server = rig4.serve(*settings, SECURE)
    when = {"kind": MeanUpdate.kind} if step == "contribute" else {"step": step}
    puppet(rig4, "site-3", When(die, **when, after=Kind.EPOCHS))
    rig4.succeed(server, *map(rig4.join, SITES))
    counted = step == "release"  # its masked update had arrived
    assert [line["sites"] for line in rig4.metrics()] == [SITES + ["site-3"] * counted, SITES, SITES]
    if step != "contribute":
        with Rig(tmp_path / "plain", homes(4)) as plain:
            server = plain.serve(*settings)
            puppet(plain, "site-3", When(die, 1 + counted))
            plain.succeed(server, *map(plain.join, SITES))
        assert rig4.gap("run", "plain/run") < 1e-5


@slow
def test_a_secure_round_waits_for_three_sites_whatever_the_quorum(rig):
    settings = [*FEDAVG, SECURE]
    server, sites, holder = held_at(rig, [*settings, "federation.quorum=2", "federation.deadline=1"], round=2)
    server.says("2 of the 3 replies needed; missing: site-2")
    release(rig, holder)
    rig.succeed(server, *sites.values())
    assert [line["sites"] for line in rig.metrics()] == [SITES] * 3


@slow
def test_a_secure_run_in_which_no_round_counts_fails(rig):
    server, _ = rig.serve(*FEDAVG, SECURE), [rig.join(site) for site in SITES[:2]]
    puppet(rig, "site-2", When(Bad("raises"), kind=Kind.EPOCHS, always=True))
    assert server.wait() == 1 and "site-2: ValueError" in server.log.splitlines()[-1]


def test_secure_aggregation_is_refused_with_a_rule_that_needs_single_updates(rig):
    server = rig.serve(*FEDAVG, SECURE, "method.rule=median")
    assert server.wait() == 2 and "hides single updates" in server.log


@pytest.mark.slow
def test_with_a_site_missing_scores_are_not_by_class(rig4, tmp_path):
    without_test_set(rig4, tmp_path)
    server = rig4.serve(*FEDAVG, "federation.quorum=3", "federation.deadline=2")
    puppet(rig4, "site-3", When(die, kind=Scores.kind))
    rig4.succeed(
        server, rig4.join("site-0", "--no-score"), rig4.join("site-1", "--alone"), rig4.join("site-2")
    )
    result = rig4.result()
    assert all("accuracy" in line and "balanced_accuracy" not in line for line in rig4.metrics())
    assert result["recall"] == {} and "3 of 4 sites" in result["scored_on"]
    own = [rig4.result(site)["here"] for site in SITES]
    assert result["accuracy"] * result["rows"] == pytest.approx(sum(s["accuracy"] * s["rows"] for s in own))
    assert (
        sorted(result["site_accuracy"]) == SITES[1:]
        and rig4.result("site-1")["alone"]["rows"] == own[1]["rows"]
    )


def test_a_site_runs_only_what_its_operator_agreed_to(rig):
    settings = ["method.name=stratify", "method.loop.selection=weighted", "rounds=2"]
    page = rig.run("explain", rig.data / "job.toml", *(f"--set={setting}" for setting in settings))
    accept = f"--accept={re.search('Job hash: (.+)', page)[1]}"
    server = rig.serve(*settings, "federation.sites=2")
    for flags, remedy in [
        (["--accept=" + "0" * 32, "--share-counts"], "unskew explain"),
        ([accept], "--share-counts"),
    ]:
        site = rig.join("site-0", *flags)
        assert site.wait() == 2 and remedy in site.log
    assert "joined" not in server.log
    assert set(re.findall('"kind": "(.+?)"', (rig.folder / "site-0/audit.jsonl").read_text())) == {"hello"}
    sites = [rig.join(site, accept, "--share-counts", "--min-sites=2") for site in SITES[:2]]
    rig.succeed(server, *sites)
    assert page in sites[0].log


@slow
def test_two_sites_are_too_few_unless_both_agree(rig):
    parties = [
        rig.serve(*FEDAVG, "federation.sites=2"),
        rig.join("site-0", "--min-sites=2"),
        rig.join("site-1"),
    ]
    for party in parties:
        assert party.wait() == 1 and "--min-sites 2" in party.log


@pytest.mark.skipif(not shutil.which("tinyproxy"), reason="tinyproxy is not installed")
def test_a_run_through_a_proxy(rig):
    port, log = free_port(), rig.folder / "proxy.log"
    (config := rig.folder / "proxy.conf").write_text(f"Port {port}\nListen 127.0.0.1\nLogLevel Info\n")
    with log.open("w") as output, subprocess.Popen(["tinyproxy", "-d", "-c", config], stdout=output) as proxy:
        try:
            until(lambda: "Accepting connections" in log.read_text())
            server, flag = rig.serve(*FEDAVG), f"--proxy=http://127.0.0.1:{port}"
            server.says("Listening")
            flags = ["--kit", rig.kits / "site-0", "--server", rig.address, "--data", rig.file_of("site-0")]
            assert "site-0 is ready to join" in rig.run("check", *flags, flag)
            rig.succeed(server, *(rig.join(site, flag) for site in SITES))
        finally:
            proxy.kill()
    assert log.read_text().count(f"CONNECT {rig.address}") >= 4
    assert rig.gap("run", "site-2") == 0
