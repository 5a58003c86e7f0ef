import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import reference, support

DOCS = support.ROOT / "docs"
PAGES = [support.ROOT / "README.md", support.ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]


def test_the_table_of_settings_is_the_codes():
    assert (DOCS / "settings.md").read_text() == reference.page(), "Run: make docs"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)


def test_the_walk_through_works():
    support.write_folders(Path("my_photos"), support.examples(20))
    support.write(Path("photo.jpg"), support.examples(1, "test")[2][2])
    Path("tests").symlink_to(support.ROOT / "tests")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env, printed = os.environ | {"PATH": path, "PYTHONPATH": str(support.ROOT)}, []
    for block in re.findall(r"```sh\n(.*?)```", (DOCS / "first-model.md").read_text(), re.DOTALL):
        done = subprocess.run(["sh", "-ec", block], env=env, capture_output=True, text=True)
        assert done.returncode == 0, (block, done.stderr)
        printed.append(done.stdout)
    inspected, _, evaluated, predicted, served = printed
    assert "Trouser" in inspected and "on 6 images" in evaluated
    assert Path("samples.png").exists() and Path("report/mistakes.png").exists()
    probability, label = predicted.split()[:2]
    assert 100 * json.loads(served)[0][label] == pytest.approx(float(probability[:-1]), abs=1)
