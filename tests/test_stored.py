"""What a released wmaudit stored must open in every later one. These files are never rewritten."""

import json
import shutil
from pathlib import Path

import pytest

import wmaudit
from tests.test_planning_audit import audit, scores

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("name", ["schema-1-planning", "schema-1-video"])
def test_a_results_folder_opens_whole(command, name):
    shutil.copytree(STORED / name, name)
    written = json.loads(Path(name, "results.json").read_text())
    assert wmaudit.Report.open(name).results.model_dump(mode="json") == written
    assert command("report", name)[0] == command("report", name, name, "--out", "both")[0] == 0
    assert "data:image/webp" in Path(name, "report.html").read_text()


def test_a_patch_gives_the_scores_that_it_gave_then(tmp_path):
    folder = STORED / "schema-1-planning"
    again = audit(tmp_path, patch=folder / "patches/trap.safetensors")
    assert scores(again)["patch"] == scores(wmaudit.Report.open(folder))["trap"]


def test_a_stored_audit_is_ranked_with_a_new_one_under_the_same_threat(command):
    audit("new", attacks=["trap"], epsilon=64.0)
    status, text = command("report", STORED / "schema-1-planning", "new")
    assert (status, "not ranked together" in text) == (0, False)
