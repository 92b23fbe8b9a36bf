"""The manual's links lead somewhere, and the code that they name is where they say."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("bench/*.md")])


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def leads_somewhere(page, text, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not target.exists():
        return False
    if anchor:
        return anchor in anchors(target)
    name = re.fullmatch(r"`([\w.]+)`", text)
    if not name or name[1] == target.name or target.suffix not in (".py", ".lua"):
        return True
    parts = name[1].split(".") if target.suffix == ".py" else [name[1]]
    defined = (rf"(def|class|function) {re.escape(part)}\b|^{re.escape(part)}\b.* =" for part in parts)
    return all(re.search(each, target.read_text(), re.MULTILINE) for each in defined)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    links = re.findall(r"\[([^\]]*)\]\((?!https?:)([^)\s]+)\)", page.read_text())
    assert [link for link in links if not leads_somewhere(page, *link)] == []
