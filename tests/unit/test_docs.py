import re
from pathlib import Path

TESTS = Path(__file__).parents[1]


def test_each_trigger_in_the_table_of_faults_names_tests_that_exist():
    page = (TESTS.parent / "docs" / "contributing.md").read_text()
    _, section = page.split("\n## Faults and their tests\n")
    _heading, _rule, *rows = [line for line in section.splitlines() if line.startswith("|")]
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
