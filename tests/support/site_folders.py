"""A standing site's folder as `join --stay` leaves it, from offers that a test makes up."""

from unskew.base.folders import write_json
from unskew.client.policy import Policy
from unskew.client.standing.approval_page import Pages, grouped
from unskew.client.standing.approvals import MARK, Approvals
from unskew.client.standing.review import Review
from unskew.client.standing.setup import Heartbeat, Setup
from unskew.job import Job
from unskew.kits.provision import kits_in_memory
from unskew.protos.standing_pb2 import Offer

CELLS = ("Zebulon", "7781.25", "unmeasured")  # which no page may show


def patients(column="ward"):
    """Sixty visits of thirty people."""
    rows = [
        f"{n // 2},Zebulon {n},{40 + n % 37},{'unmeasured' if n == 7 else 7781.25 - n},{'AB'[n % 2]},"
        f"{n % 3 // 2}"
        for n in range(60)
    ]
    return "\n".join([f"patient_id,full_name,age,creatinine,{column},died", *rows]) + "\n"


def offer(*keys, key="0002-abcd", sites="abc", model="", operator="ann"):
    wire = Job.from_table({}).with_overrides(keys).to_wire()
    return Offer(key=key, job=wire, sites=sites, model=model, operator=operator)


class SiteFolder:
    """Of the site `a`."""

    def __init__(self, out, rules="", table=None):
        out.mkdir(exist_ok=True)
        self.out, self.approvals = out, Approvals(out)
        write_json(out / MARK, {"format": 1, "site": "a"})
        (file := out.parent / "policy.toml").write_text(rules)
        (data := out.parent / "patients.csv").write_text(table or patients())
        self.policy = lambda: Policy().under(file)
        self.review = Review(kits_in_memory("a", 0)[1]["a"], self.policy, out)
        self.heartbeat = Heartbeat(out, Setup(site="a", server="server:1", data=str(data)), self.policy)
        self.heartbeat.beat(connected=True)

    def pages(self, *offers):
        self.review.judge(offers)
        return [Pages(self.out).of(runs) for runs in grouped(self.approvals.offered())]

    def says(self, *keys, **terms):
        """Each section of one job's page, by its heading's first words."""
        (page,) = self.pages(offer(*keys, **terms))
        return {" ".join(each.heading.split()[:2]): " ".join(each.points) for each in page.sections}
