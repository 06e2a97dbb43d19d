import re
from pathlib import Path

TESTS = Path(__file__).parents[1]


def test_each_trigger_on_the_page_of_faults_names_tests_that_exist():
    page = (TESTS.parent / "docs" / "faults.md").read_text()
    _heading, _rule, *rows = [line for line in page.splitlines() if line.startswith("|")]
    assert rows
    for row in rows:
        named = re.findall(r"`([^`]+)::([^`]+)`", row)
        assert named, row
        for file, test in named:
            assert f"def {test}(" in (TESTS / file).read_text(), f"{file} has no {test}"


def test_every_link_between_pages_leads_somewhere():
    for page in [TESTS.parent / "README.md", *TESTS.parent.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, f"{page.name} links to {file}#{anchor}"
