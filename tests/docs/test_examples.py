"""The examples that open the manual's pages are ones that Flowsig takes."""

import re

import pytest

from flowsig import lang
from flowsig.click.router import ClickRouter
from flowsig.fpr.validate import validate
from flowsig.runtime import settings
from tests.docs.console import ROOT, blocks

PAGES = sorted(ROOT.glob("docs/data-plane/*.md"))


@pytest.mark.parametrize("text", [each for page in PAGES for each in blocks(page, "toml")])
def test_a_service_file(text):
    fpr = lang.loads(text).fpr
    validate(fpr)
    assert fpr.fpros[0].connections


def test_the_configurations_fit_into_one_file(tmp_path):
    first, *_ = blocks("docs/configuration.md", "ini")
    (protect,), (xdp,) = (blocks(f"docs/data-plane/{each}.md", "ini") for each in ("host", "xdp"))
    (tmp_path / "sigmgr.conf").write_text(first + protect + xdp.removeprefix("[flowstream]"))
    read = settings.read(tmp_path / "sigmgr.conf")
    assert read.tenants["acme"].nics == read.flowstream.xdp_nics
    assert read.flowstream.protect == ("wan0",)


def test_the_click_configuration():
    assert len(ClickRouter(blocks("docs/elements.md", "")[0]).graph.nodes) == 5


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_files_that_a_guide_names_exist(page):
    named = re.findall(r"`([\w-]+/[\w/-]*(?:\.py|/))`", (ROOT / page).read_text())
    assert len(named) > 5 and not [each for each in named if not (ROOT / each).exists()]
