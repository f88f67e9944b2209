"""One-job sites remember their rosters under any --out, and go on only with the exposed site's word."""

import pytest
from support.puppets import SITES

from unskew.client.guards.exposure import Agreed, ExposesNobody, read_consent, write_consent
from unskew.client.guards.rosters import Rosters, home_of
from unskew.errors import InputError
from unskew.job import Job
from unskew.kits.provision import kits_in_memory

ABC, ABCD = tuple("abc"), tuple("abcd")


@pytest.fixture(scope="module")
def kits():
    return kits_in_memory(ABCD, 0)[1]


def summed(kits, run, *rosters, job=None, **agreed):
    """As a new process of the site a."""
    guard = ExposesNobody("a", Rosters(home_of(kits["a"])), Agreed(**agreed), run, Job.from_table(job or {}))
    for number, roster in enumerate(rosters):
        guard.roster(f"step/{number}", roster)


@pytest.mark.parametrize(("first", "then"), [(ABCD, ABC), (ABC, ABCD)])
def test_only_the_exposed_site_s_own_consent_for_these_sites_will_do(kits, tmp_path, first, then):
    def consent(name, sites):
        write_consent(kits[name], sites, tmp_path / "consent")
        return read_consent(kits["a"], tmp_path / "consent")

    summed(kits, "first", first)
    with pytest.raises(InputError, match=f"have d run `unskew consent --kit KIT --sites {','.join(then)}`"):
        summed(kits, "second", then, consents=[consent("b", then), consent("d", first)], revoked=["c"])
    summed(kits, "second", then, consents=[consent("d", then)])
    summed(kits, "third", then)


def test_dropping_out_being_revoked_and_epsilon_need_no_consent(kits):
    summed(kits, "first", ABCD)
    summed(kits, "dropped out", ABCD, ABC)
    summed(kits, "private", tuple("abd"), job={"privacy": {"epsilon": 1.0}})
    summed(kits, "back", ABCD)
    summed(kits, "revoked", ABC, revoked=["d"])


def test_a_consent_from_elsewhere_or_for_other_sites_is_refused(kits, tmp_path):
    write_consent(kits_in_memory("d", 0)[1]["d"], ABC, stranger := tmp_path / "stranger")
    write_consent(kits["d"], ABC, edited := tmp_path / "edited")
    edited.write_text(edited.read_text().replace('"c"', '"e"'))
    (junk := tmp_path / "junk").write_text("yes")
    for path in stranger, edited, junk:
        with pytest.raises(InputError, match="no consent by a site of this federation"):
            read_consent(kits["a"], path)


@pytest.mark.slow
def test_a_run_that_leaves_a_site_out_goes_on_once_that_site_has_consented(rig4):
    rig, quick = rig4, ("method.name=fedavg", "rounds=1")
    rig.succeed(rig.serve(*quick), *(rig.join(site) for site in (*SITES, "site-3")))

    def join(*flags):
        return [rig.join(site, "--out", f"{site}.2", *flags) for site in SITES]

    server, sites = rig.serve(*quick, "federation.sites=3", out="three"), join()
    assert [site.wait() for site in sites] == [2, 2, 2] and "unskew consent" in sites[0].log, rig.logs()
    server.says("would expose site-3", times=3)
    rig.run("consent", "--kit", rig.kits / "site-3", "--sites", ",".join(SITES))
    rig.succeed(*join("--consent", "site-3.consent"), server)
