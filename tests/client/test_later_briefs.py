"""While `auto` tries models, the server briefs a site several times."""

import pytest
from support.private_runs import staged, table_job

from unskew.client.site import Site
from unskew.errors import BadMessage
from unskew.job.sections import Privacy
from unskew.protos import requests


def test_a_later_brief_cannot_take_the_masks_off(tmp_path):
    with staged(table_job(tmp_path, rows=60).model_copy(update={"privacy": Privacy()})) as scene:
        honest = scene.sites["s0"]
    asked = {type(request): request for name, request, _ in scene.heard if name == "s0"}
    hello, brief = asked[requests.Hello], asked[requests.Brief]
    site = Site(honest._kit, honest._load, {}, honest.policy)
    site.answer(hello.model_copy(update={"job": hello.job.replace('"linear"', '"auto"')}))
    site.answer(brief.model_copy(update={"model": "linear", "trial": True}))
    for change in {"sites": 2}, {"small_quorum": True}:
        with pytest.raises(BadMessage, match="changed its brief"):
            site.answer(brief.model_copy(update={"model": "linear", "facts": brief.facts | change}))
    site.answer(brief.model_copy(update={"model": "linear"}))
    assert site.briefing.plan.secure


@pytest.mark.parametrize("key", ["train.lr=0.01", "method.max_bytes=1e9"])
def test_trees_are_refused_where_the_jobs_page_does_not_declare_them(tmp_path, key):
    job = table_job(tmp_path, rows=60).model_copy(update={"privacy": Privacy()})
    with staged(job) as scene:
        honest = scene.sites["s0"]
    asked = {type(request): request for name, request, _ in scene.heard if name == "s0"}
    site, wire = (
        Site(honest._kit, honest._load, {}, honest.policy),
        job.with_overrides(["model.name=auto", key]).to_wire(),
    )
    site.answer(asked[requests.Hello].model_copy(update={"job": wire}))
    with pytest.raises(BadMessage, match="trees, which are no part of the job"):
        site.answer(asked[requests.Brief].model_copy(update={"model": "trees"}))
    assert "brief" not in site.store
