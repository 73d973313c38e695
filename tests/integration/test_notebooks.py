"""Notebooks as Jupyter, Colab and Kaggle save them. The first cell of each fixture says what it is for."""

import json
import os
import shutil
import subprocess

import nbformat
import pytest

from depinplace.sources.documents import Document
from depinplace_codemods.facts.places import Unit
from programs import FIXTURES

NOTEBOOKS = FIXTURES / "notebooks"


def copy(project, name, to=None):
    to = to or f"{name}.ipynb"
    project.write(to, (NOTEBOOKS / f"{name}.ipynb").read_bytes())
    return to


def slow(name):
    return pytest.param(name, marks=pytest.mark.slow)


def with_last_write_repaired(text):
    return "y = y + 1".join(text.rsplit("y += 1", 1))


def as_format_3(content):
    return nbformat.writes(nbformat.reads(json.dumps(content), 4), version=3)


def as_one_string(content):
    for cell in content["cells"]:
        cell["source"] = "".join(cell["source"])
    return json.dumps(content)


LAYOUTS = {
    "Jupyter": lambda content: json.dumps(content, indent=1, ensure_ascii=False) + "\n",
    "Colab": lambda content: json.dumps(content, indent=2, ensure_ascii=False),
    "VS Code on Windows": lambda content: "\ufeff" + json.dumps(content, indent=4).replace("\n", "\r\n"),
    "Kaggle": as_one_string,
    "IPython 2": as_format_3,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_edit_keeps_the_layout_of_the_json(tmp_path, layout):
    before = LAYOUTS[layout](json.loads((NOTEBOOKS / "lesson.ipynb").read_bytes()))
    path = tmp_path / "lesson.ipynb"
    path.write_bytes(before.encode())
    document, cell = Document(str(path)), Unit(str(path), 4)
    edited = document.with_units({cell: with_last_write_repaired(document.units[cell])})
    assert edited.decode() == with_last_write_repaired(before) != before


@pytest.mark.parametrize("layout", ["VS Code on Windows", "IPython 2"])
def test_only_the_line_that_ran_changes(project, layout):
    before = LAYOUTS[layout](json.loads((NOTEBOOKS / "lesson.ipynb").read_bytes()))
    project.write("my lesson.ipynb", before.encode())
    report = project.fix("my lesson.ipynb", dry_run=True, steps=2)
    (finding,) = report.findings
    assert (finding.write.cell, finding.write.line) == (4, 5)
    assert (finding.backward.cell, finding.backward.line) == (5, 3)
    subprocess.run(["git", "apply"], input=report.diff.encode(), check=True)
    assert project.read("my lesson.ipynb") == with_last_write_repaired(before)


@pytest.mark.parametrize(
    ("name", "faulty"),
    [("runs_notebook", "parts.ipynb"), ("imports_notebook", "parts.ipynb"), ("runs_script", "script.py")],
)
def test_code_from_other_files(project, name, faulty):
    (project.root / "lessons").mkdir()
    shutil.copy(NOTEBOOKS / faulty, "lessons")
    report = project.fix(copy(project, name, to="lessons/main.ipynb"))
    assert (report.exit_code, report.written) == (0, (f"lessons/{faulty}",)), str(report)


def test_a_fault_between_magics_and_in_a_cell_after_a_stopped_one(project):
    path = copy(project, "between_magics", to="CAPITALS.IPYNB")
    before = project.read(path)
    assert project.fix(path, steps=2).exit_code == 0
    assert project.read(path) == with_last_write_repaired(before)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"code"', '"Code"', "cell 2 has the type 'Code'"),
        ('"nbformat": 4', '"nbformat": "4"', "nbformat is '4'"),
        ('"nbformat": 4', '"nbformat": 2', "open it in Jupyter and save it"),
        ("]", "", "not a notebook"),
    ],
)
def test_a_damaged_notebook_is_refused_before_it_runs(project, old, new, said):
    path = copy(project, "lesson")
    project.write(path, project.read(path).replace(old, new, 1).encode())
    report = project.check(path)
    assert (report.exit_code, report.runs) == (2, 0)
    assert said in str(report)


def test_a_failure_before_the_training_shows_its_cell(project):
    report = project.check(copy(project, "fails_early"))
    assert report.exit_code == 2
    assert 'cell 3", line 1' in str(report) and "ZeroDivisionError" in str(report)
    assert "IPython" not in str(report)


def test_a_missing_ipython_is_named(project, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert "pip install ipython" in str(project.check(copy(project, "lesson")))


@pytest.mark.parametrize("name", ["imports_written", slow("runs_written"), "starts_written"])
def test_a_written_file_is_repaired_in_its_cell(project, name):
    path = copy(project, name)
    before = project.read(path)
    report = project.fix(path)
    assert report.exit_code == 0, str(report)
    assert [(finding.write.cell, finding.write.line) for finding in report.findings] == [(3, 6)]
    assert project.read(path) == with_last_write_repaired(before)
    assert list(project.tree()) == [path]


def test_lines_that_only_a_hosted_machine_can_run_are_skipped_and_reported(project):
    report = project.fix(copy(project, "hosted"))
    assert (report.exit_code, report.written) == (0, ("hosted.ipynb",)), str(report)
    assert [note.split("`")[:2] for note in report.notes if "Skipped" in note] == [
        ["hosted.ipynb:cell 3:7: Skipped ", "google.colab.drive.mount()"],
        ["hosted.ipynb:cell 3:8: Skipped ", "google.colab.files.upload()"],
        ["hosted.ipynb:cell 3:8: Skipped ", "google.colab.files.upload.keys()"],
        ["hosted.ipynb:cell 3:12: Skipped ", "kaggle_secrets.UserSecretsClient()"],
        ["hosted.ipynb:cell 3:12: Skipped ", "kaggle_secrets.UserSecretsClient.get_secret()"],
        ["hosted.ipynb:cell 3:13: Skipped ", "%load_ext no_such_extension"],
        ["hosted.ipynb:cell 3:14: Skipped ", "%tensorflow_version 2.x"],
        ["hosted.ipynb:cell 4:1: Skipped ", "%%R"],
    ]
    assert "hosted.ipynb:cell 3:15: `exit 7` failed, with exit status 7." in report.notes


@pytest.mark.skipif(os.path.isdir("/content") or os.path.isdir("/kaggle"), reason="this is a hosted machine")
def test_titles_folders_and_restarts_of_a_hosted_notebook(project):
    path = copy(project, "colab_habits", to="n.ipynb")
    before = project.read(path)
    report = project.fix(path)
    assert report.exit_code == 0, str(report)
    assert [(finding.write.cell, finding.write.line) for finding in report.findings] == [(3, 6)]
    assert project.read(path) == with_last_write_repaired(before)
    assert report.notes == (
        "n.ipynb:cell 2:1: Skipped `%cd /content/drive/MyDrive/lesson`: there is no such folder.",
        "n.ipynb:cell 2:4: Skipped `exit()`: there is no kernel to restart.",
        "n.ipynb:cell 3:2: There is no /kaggle/working/ here, so the file goes into the working directory.",
    )


def test_no_installer_runs(project, monkeypatch):
    project.write("bin/pip", b"#!/bin/sh\necho pip ran\nexit 1\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{project.root / 'bin'}{os.pathsep}{os.environ['PATH']}")
    report = project.fix(copy(project, "installs", to="n.ipynb"))
    assert (report.exit_code, report.findings[0].write.line) == (0, 10), str(report)
    places = [note.split(": ")[0] for note in report.notes if "installed packages" in note]
    assert places == ["n.ipynb:cell 3:1", *(f"n.ipynb:cell 4:{line}" for line in (1, 4, 5, 8, 9))]


@pytest.mark.parametrize("name", ["ends_in_error", slow("ends_unfinished")])
def test_a_broken_cell_after_the_training_is_reported(project, name):
    path = copy(project, name)
    report = project.fix(path)
    assert (report.exit_code, report.written) == (0, (path,)), str(report)
    assert "cell 5" in next(note for note in report.notes if "fails after the training" in note)


@pytest.mark.parametrize("name", ["broken_tuning", slow("broken_script")])
def test_a_broken_cell_that_would_train_is_never_clean(project, name):
    report = project.check(copy(project, name))
    assert report.exit_code == 2
    assert "NameError" in str(report)


def test_a_repair_may_not_break_a_later_cell(project):
    path = copy(project, "relies_on_write")
    assert project.fix(path).exit_code == 0
    namespace = {}
    for cell in json.loads(project.read(path))["cells"][1:]:
        exec("".join(cell["source"]), namespace)
    assert namespace["kept"] is namespace["y"]


def test_cells_that_are_tagged_to_fail_are_left_alone(project):
    report = project.fix(copy(project, "tagged"))
    assert report.exit_code == 0, str(report)
    assert [finding.write.cell for finding in report.findings] == [5]
