import base64
import json
import shutil
import stat
from dataclasses import replace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from support.pages import ROOT, run, shell_blocks
from typer.testing import CliRunner

from unskew.cli import build_app
from unskew.errors import InputError
from unskew.job import Job
from unskew.kits import enrol, folder
from unskew.kits.certificates import dump_key, load_key, new_key
from unskew.kits.grant import Grant
from unskew.kits.issuer import Issuer
from unskew.kits.kit import load_kit
from unskew.kits.provision import provision
from unskew.kits.request import EnrolmentRequest, write_request
from unskew.server.serve import check_start


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def kits(tmp_path):
    """A federation with one kit that the provisioner made."""
    provision(tmp_path / "kits", "localhost", ["old"])
    return tmp_path / "kits"


def ask(kits, name, home=None):
    return enrol.request(name, kits.parent / (home or name)).source


def enrolled(kits, name, **options):
    provision(kits, sign=[ask(kits, name)], **options)
    return enrol.install(name, kits / f"{name}.grant", kits.parent / name).kit


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def refused(why, path, action, *arguments, **options):
    before = contents(path)
    with pytest.raises(InputError, match=why):
        action(*arguments, **options)
    assert contents(path) == before


def test_an_enrolled_site_shares_the_secrets_and_its_key_stays_at_home(kits, tmp_path):
    request = ask(kits, "north")
    key = (tmp_path / "north/request.key").read_bytes()
    assert x509.load_pem_x509_csr(request.read_bytes()).public_key() == load_key(key).public_key()
    with pytest.raises(InputError, match="still needs its grant"):
        load_kit(tmp_path / "north", "site")
    enrolled(kits, "north")

    north, server = load_kit(tmp_path / "north", "site"), load_kit(kits / "server", "server")
    assert north.key_pem == key
    assert north.fingerprint == load_kit(kits / "old", "site").fingerprint
    assert (server.admit(north.cert_pem), server.sites()) == ("north", ("north", "old"))
    assert {file.name for file in (tmp_path / "north").iterdir()} == {
        f.name for f in (kits / "old").iterdir()
    }
    private = [tmp_path / "north" / name for name in ("key.pem", "group.secret", "ckks.secret")]
    assert {stat.S_IMODE(file.stat().st_mode) for file in private} == {0o600}
    assert not any(key.splitlines()[2] in content for content in contents(kits).values())


def test_a_grant_is_useless_without_the_key(kits, tmp_path):
    north, south, path = enrolled(kits, "north"), enrolled(kits, "south"), kits / "north.grant"
    grant = Grant.read(path)
    assert grant.open(north.key) == (north.group_secret, north.ckks)

    seen = path.read_bytes() + base64.b64decode(grant.sealed)
    for secret in (north.group_secret[:12], north.ckks[300:312], north.ckks[-40:-28]):
        shifted = [base64.b64encode(secret[start : start + 9]) for start in range(3)]
        assert not any(form in seen for form in (secret, secret.hex().encode(), *shifted))
    others = (load_key((kits / name / "key.pem").read_bytes()) for name in ("server", "authority", "old"))
    for key in (south.key, new_key(), *others):
        with pytest.raises(ValueError, match="another key"):
            grant.open(key)
    ask(kits, "north", "thief")
    for home in ("thief", "empty"):
        refused("sealed to a key that is not in", tmp_path, enrol.install, "north", path, tmp_path / home)

    shutil.copytree(tmp_path / "south", tmp_path / "insider")
    (tmp_path / "insider/cert.pem").write_text(grant.certificate)
    with pytest.raises(InputError, match="does not belong"):
        load_kit(tmp_path / "insider", "site")


@pytest.mark.parametrize("renewal", [False, True])
def test_no_changed_byte_of_a_request_changes_what_it_asks(kits, tmp_path, renewal):
    if renewal:
        enrolled(kits, "north")
    text, changed = ask(kits, "north").read_bytes(), tmp_path / "changed.pem"
    true, ca, refusals = (
        EnrolmentRequest.read(tmp_path / "north/request.pem"),
        (kits / "old/ca.pem").read_bytes(),
        0,
    )
    for place in range(len(text)):
        changed.write_bytes(text[:place] + bytes([text[place] ^ 1]) + text[place + 1 :])
        try:
            request = EnrolmentRequest.read(changed)
            request.vet(ca, ["north"] * renewal, {}, compared=False)
        except InputError:
            refusals += 1
        else:  # a line's end, or one of base64's spare bits
            assert replace(request, source=true.source) == true
    assert refusals > 0.95 * len(text)


def test_a_request_with_another_name_written_into_it_grants_nothing(kits, tmp_path):
    lines = ask(kits, "north").read_bytes().splitlines(keepends=True)
    body = base64.b64decode(b"".join(lines[2:-1])).replace(b"north", b"south")
    (tmp_path / "forged.pem").write_bytes(b"".join([*lines[:2], base64.encodebytes(body), lines[-1]]))
    refused("changed after it was made", kits, provision, kits, sign=[tmp_path / "forged.pem"])


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (b"", "not a request"),
        (dump_key(new_key()), "not a request"),
        (bytes(10**5), "too large"),
        (b"unskew request, format 2\n", "newer unskew"),
        (write_request("../north", new_key(), None), "cannot name a site"),
        (write_request("server", new_key(), None), "reserved"),
        (write_request("OLD", new_key(), None), "only in case"),
        (write_request("north", ec.generate_private_key(ec.SECP224R1()), None), "damaged"),
    ],
    ids=range(8),
)
def test_what_is_no_fit_request_is_refused(kits, tmp_path, content, why):
    (tmp_path / "request.pem").write_bytes(content)
    refused(why, tmp_path, provision, kits, sign=[ask(kits, "south"), tmp_path / "request.pem"])


def test_nobody_takes_a_member_s_name_or_key(kits, tmp_path):
    north, south = enrolled(kits, "north"), enrolled(kits, "south")
    provision(tmp_path / "other", "localhost", ["north"])
    foreign = load_kit(tmp_path / "other/north", "site")
    for name, key, held, why in [
        ("north", new_key(), None, "already a member"),
        ("old", new_key(), None, "already a member"),
        ("north", new_key(), (south.cert_pem, south.key), "with the kit of south"),
        ("north", new_key(), (north.cert_pem, south.key), "damaged or changed"),
        ("north", new_key(), (foreign.cert_pem, foreign.key), "another federation"),
        ("east", north.key, None, "already north's"),
    ]:
        (tmp_path / "request.pem").write_bytes(write_request(name, key, held))
        refused(why, kits, provision, kits, sign=[tmp_path / "request.pem"])
    provision(kits, revoke=["south"])
    refused("revoked name", kits, provision, kits, sign=[ask(kits, "south")])
    refused("named twice", kits, provision, kits, sign=[ask(kits, "west"), ask(kits, "west", "thief")])


def test_a_lost_kit_is_replaced_by_comparing_the_fingerprint(kits, tmp_path):
    lost = enrolled(kits, "north")
    true, false = enrol.request("north", tmp_path / "new"), ask(kits, "north", "thief")
    refused("another fingerprint", kits, provision, kits, sign=[false], fingerprints=[true.fingerprint])
    refused(
        "another fingerprint", kits, provision, kits, sign=[true.source], fingerprints=[true.fingerprint[:9]]
    )
    provision(kits, sign=[true.source], fingerprints=[true.fingerprint.upper().replace("-", " ")])
    assert enrol.install("north", kits / "north.grant", tmp_path / "new").kit.fingerprint == lost.fingerprint
    refused("current key", kits, provision, kits, sign=[ask(kits, "north")])


def test_a_changed_grant_is_refused(kits, tmp_path):
    enrolled(kits, "south")
    provision(kits, sign=[ask(kits, "north")])
    provision(tmp_path / "other", "localhost", sign=[ask(kits, "north")])
    table, south, foreign = (
        json.loads(path.read_text())
        for path in (kits / "north.grant", kits / "south.grant", tmp_path / "other/north.grant")
    )
    # Anyone can seal secrets of their own choice to a public key.
    planted = Grant.seal(table["authority"].encode(), table["certificate"].encode(), bytes(32), b"known")
    changes = [{"sealed": planted.sealed}, {"issued": "9999"}, {"format": 0}, {"format": "1"}]
    changes += [{key: donor[key]} for donor in (south, foreign) for key in table if donor[key] != table[key]]
    changes += [{key: value} for key in table for value in (None, 1.5e-9, [], "é")]
    texts = [json.dumps(table | change) for change in changes]
    for text in (*texts, json.dumps(table)[:-9], "[]", "{}", "[" * 10**5, ""):
        (tmp_path / "x.grant").write_text(text)
        refused(
            "not a grant",
            tmp_path / "north",
            enrol.install,
            "north",
            tmp_path / "x.grant",
            tmp_path / "north",
        )
    (tmp_path / "x.grant").write_text(json.dumps(table | {"format": 2}))
    refused("newer unskew", kits, enrol.install, "north", tmp_path / "x.grant", tmp_path / "north")
    refused("grant of south", tmp_path, enrol.install, "north", kits / "south.grant", tmp_path / "north")


def test_another_federation_s_grant_is_refused(kits, tmp_path):
    home, request = tmp_path / "north", ask(kits, "north")
    ours = provision(kits, sign=[request]).federation
    assert provision(tmp_path / "other", "localhost", sign=[request]).federation != ours
    refused("another fingerprint", home, enrol.install, "north", tmp_path / "other/north.grant", home, ours)
    enrol.install("north", kits / "north.grant", home, ours)
    provision(tmp_path / "other", renew=True)
    refused("another federation", home, enrol.install, "north", tmp_path / "other/north.grant", home)


def test_renewal_changes_the_key_and_the_kit_works_throughout(kits, tmp_path):
    shutil.copytree(kits / "old", tmp_path / "old")
    keys = {load_kit(tmp_path / "old", "site").key_pem}
    for turn in range(3):
        request = ask(kits, "old")
        shutil.copy(request, tmp_path / f"{turn}.pem")
        assert load_kit(tmp_path / "old", "site").key_pem in keys
        keys.add(enrolled(kits, "old").key_pem)
    assert len(keys) == 4
    assert load_kit(kits / "server", "server").admit(load_kit(tmp_path / "old", "site").cert_pem) == "old"
    for turn in range(2):  # replayed, these would put a retired key back on record
        refused("current key", kits, provision, kits, sign=[tmp_path / f"{turn}.pem"])


def test_an_expired_kit_is_renewed_and_an_expired_grant_refused(kits, tmp_path):
    provision(kits, sites=["late"], days=-0.5)
    home = shutil.copytree(kits / "late", tmp_path / "late")
    provision(kits, sign=[ask(kits, "late")], days=-0.5)
    refused("expired", home, enrol.install, "late", kits / "late.grant", home)
    enrolled(kits, "late")
    assert load_kit(home, "site").expiry_warning() is None


def test_rotation_seals_new_secrets_to_the_keys_on_record(kits, tmp_path):
    north, south = enrolled(kits, "north"), enrolled(kits, "south")
    earlier = shutil.copy(kits / "north.grant", tmp_path / "earlier.grant")
    pending = ask(kits, "north")
    changes = provision(kits, revoke=["south"], rotate=True)
    assert (changes.issued, changes.granted) == (("server", "old"), ("north",))
    assert not (kits / "north").exists()

    done = enrol.install("north", kits / "north.grant", tmp_path / "north")
    assert done.new_secrets and done.kit.key_pem == north.key_pem
    assert done.kit.fingerprint == load_kit(kits / "old", "site").fingerprint != north.fingerprint
    assert Grant.read(kits / "south.grant").open(south.key)[0] != done.kit.group_secret
    refused("older than", tmp_path, enrol.install, "north", earlier, tmp_path / "north")
    assert provision(kits, sign=[pending]).granted == provision(kits, renew=True).granted == ("north",)
    assert not enrol.install("north", kits / "north.grant", tmp_path / "north").new_secrets
    assert load_kit(tmp_path / "north", "site").key_pem != north.key_pem


def test_the_provisioner_alone_makes_an_operator_who_gets_no_secrets(kits, tmp_path):
    ann = enrolled(kits, "ann", operators=["ann"])
    assert Grant.read(kits / "ann.grant").open(ann.key) == (b"", b"")
    assert provision(kits, rotate=True).granted == ()
    enrolled(kits, "ann")
    server = load_kit(kits / "server", "server")
    assert server.admit(load_kit(tmp_path / "ann", "operator").cert_pem, "operator") == "ann"
    assert server.sites() == ("old",)


@pytest.mark.parametrize("writes", range(6))
def test_an_install_that_was_cut_short_is_finished_by_the_same_call(kits, tmp_path, monkeypatch, writes):
    enrolled(kits, "north")
    provision(kits, sign=[ask(kits, "north")], rotate=True)
    left, write = iter(range(writes)), folder.write_atomically
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(folder, "write_atomically", lambda *arguments: (next(left), write(*arguments)))
        enrol.install("north", kits / "north.grant", tmp_path / "north")
    for _ in range(2):
        enrol.install("north", kits / "north.grant", tmp_path / "north")
        assert load_kit(tmp_path / "north", "site").fingerprint == Issuer.read(kits / "authority").fingerprint


def test_enrol_overwrites_nothing_that_is_another_s(kits, tmp_path):
    first = enrol.request("north", tmp_path / "north")
    first.source.unlink()
    assert enrol.request("north", tmp_path / "north").fingerprint == first.fingerprint
    (tmp_path / "tls").mkdir()
    (tmp_path / "tls/key.pem").write_text("the web server's")
    for out, why in [
        ("north", "request of north"),
        ("kits/old", "kit of old"),
        ("kits/server", "kit of server"),
        ("kits/authority", "the authority"),
        ("kits", "not a kit"),
        ("tls", "not a kit"),
        ("tls/key.pem", "is a file"),
    ]:
        refused(why, tmp_path, enrol.request, "south", tmp_path / out)


def test_both_sides_print_the_same_fingerprints_and_email_does_no_harm(tmp_path):
    def printed(line):
        done = CliRunner().invoke(build_app(), line.split(), catch_exceptions=False)
        assert done.exit_code == 0
        return [line for line in done.stdout.splitlines() if line.startswith("Fingerprint")]

    def mailed(path):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))

    assert printed("provision --host localhost") == []
    at_site = printed("enrol north --out kit")
    mailed(tmp_path / "kit/request.pem")
    at_provisioner = printed(f"provision --sign kit/request.pem --fingerprint {at_site[0].split()[-1]}")
    mailed(tmp_path / "kits/north.grant")
    at_site += printed("enrol north --grant kits/north.grant --out kit")
    assert at_site == at_provisioner
    assert len({line.split()[-1] for line in at_site}) == 2


def test_a_server_whose_sites_have_yet_to_enrol_says_so(tmp_path):
    provision(tmp_path / "kits", "localhost")
    with pytest.raises(InputError, match="lists no sites"):
        check_start(Job.from_table({}), load_kit(tmp_path / "kits/server", "server"), "cpu")


@pytest.mark.slow
def test_the_page_runs_as_printed_and_its_site_trains_beside_kits_that_were_made_for_others(tmp_path):
    (tmp_path / "job.toml").write_text('passes = 3\ndata.source = "digits"\nsimulation.sites = 3\n')
    federation = """
    unskew split job.toml --out sites
    unskew provision --host localhost --sites site-1,site-2 --out kits
    unskew join --kit kit --server localhost:8443 --data sites/site-0.npz --out runs/north &
    for i in 1 2; do unskew join --kit kits/site-$i --server localhost:8443 --data sites/site-$i.npz & done
    unskew serve sites/job.toml --kit kits/server --listen localhost:8443 --out runs/server
    """
    run([*shell_blocks(ROOT / "docs/reference/enrolment.md"), federation], tmp_path)
    result = json.loads((tmp_path / "runs/server/result.json").read_text())
    assert result["privacy"]["masked"] and result["accuracy"] > 0.8
    assert (tmp_path / "runs/north/model.safetensors").is_file()
