import json
import os
import subprocess

import nbformat
import pytest

SETUP = "%env MODE=fast\n!false\n%matplotlib inline\nimport torch\nw = torch.ones(3, requires_grad=True)"
DEFINITION = "\n\ndef f(x):\n    y = x.exp()  # é\n    y += 1\n    return y"
ONE_PASS = "f(w).sum().backward()"
TRAINING = "%%time\nfor step in range(10**9):\n    f(w).sum().backward()"


def notebook(*sources):
    cells = [nbformat.v4.new_markdown_cell("# Título"), *map(nbformat.v4.new_code_cell, sources)]
    cells[1].outputs = [nbformat.v4.new_output("stream", text='    "source": ["y += 1"]\n')]
    return json.loads(
        nbformat.writes(nbformat.v4.new_notebook(cells=cells, metadata={"colab": {"name": "x"}}))
    )


def save(project, *sources, tags=()):
    """Writes n.ipynb. The first source is cell 2, and `tags` go on cell 3."""
    content = notebook(*sources)
    content["cells"][2]["metadata"]["tags"] = list(tags)
    project.write("n.ipynb", json.dumps(content, indent=1).encode())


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
def test_only_the_line_that_ran_changes(project, layout):
    before = LAYOUTS[layout](notebook(SETUP, DEFINITION, DEFINITION, TRAINING))
    project.write("my lesson.ipynb", before.encode())
    report = project.fix("my lesson.ipynb", dry_run=True, steps=2)
    (finding,) = report.findings
    assert (finding.write.cell, finding.write.line, finding.backward.cell, finding.backward.line) == (
        4,
        5,
        5,
        3,
    )
    subprocess.run(["git", "apply"], input=report.diff.encode(), check=True)
    assert project.read("my lesson.ipynb") == "y = y + 1".join(before.rsplit("y += 1", 1))


@pytest.mark.parametrize("use", ["%run parts.ipynb", "from parts import f", "%run script.py"])
def test_code_from_other_files(project, use):
    project.write("lessons/parts.ipynb", json.dumps(notebook(DEFINITION), indent=1).encode())
    project.write("lessons/script.py", DEFINITION.encode())
    project.write("lessons/main.ipynb", json.dumps(notebook(SETUP, use, "f(w).sum().backward()")).encode())
    report = project.fix("lessons/main.ipynb")
    assert report.exit_code == 0, str(report)
    assert report.written == ("lessons/script.py" if "script" in use else "lessons/parts.ipynb",)


def test_a_fault_between_magics_and_in_a_cell_after_a_stopped_one(project):
    faulty = (
        "y = w.exp()\nif True:\n    !echo hi\n    files = !ls\n    y += 1\n%time z = 1\ny.sum().backward()"
    )
    endless = "while True:\n    w.sum().backward()"
    project.write("n.ipynb", json.dumps(notebook(SETUP, endless, faulty), indent=1).encode())
    assert project.fix("n.ipynb", steps=2).exit_code == 0
    assert '"    y = y + 1\\n"' in project.read("n.ipynb")


def test_an_extension_in_capitals(project):
    project.write("N.IPYNB", json.dumps(notebook(SETUP, DEFINITION, "f(w).sum().backward()")).encode())
    report = project.fix("N.IPYNB")
    assert (report.exit_code, report.findings[0].write.cell) == (0, 3)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"code"', '"Code"', "cell 2 has the type 'Code'"),
        ('"nbformat": 4', '"nbformat": "4"', "nbformat is '4'"),
    ],
)
def test_a_damaged_notebook_is_refused_before_it_runs(project, old, new, said):
    project.write("n.ipynb", json.dumps(notebook(SETUP, "w.sum().backward()")).replace(old, new, 1).encode())
    report = project.check("n.ipynb")
    assert (report.exit_code, report.runs) == (2, 0)
    assert said in str(report)


def test_errors(project, monkeypatch):
    project.write("broken.ipynb", b'{"cells": [')
    assert "not a notebook" in str(project.check("broken.ipynb"))
    project.write("n.ipynb", json.dumps(notebook(SETUP, "1 / 0")).encode())
    said = str(project.check("n.ipynb"))
    assert "ZeroDivisionError" in said and 'cell 3", line 1' in said and "IPython" not in said
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert "pip install ipython" in str(project.check("n.ipynb"))


@pytest.mark.parametrize("use", ["from parts import f\n" + ONE_PASS, "%run parts.py\n" + ONE_PASS])
@pytest.mark.skip(reason="sites.py does not ask written_cells yet")
def test_a_written_module_is_repaired_in_its_cell(project, use):
    save(project, SETUP, "\n%%writefile parts.py" + DEFINITION, use)
    before = project.read("n.ipynb")
    report = project.fix("n.ipynb")
    (finding,) = report.findings
    assert (report.exit_code, finding.write.cell, finding.write.line) == (0, 3, 6), str(report)
    assert project.read("n.ipynb") == "y = y + 1".join(before.rsplit("y += 1", 1))
    assert list(project.tree()) == ["n.ipynb"]


def test_lines_that_only_a_hosted_machine_can_run_are_skipped_and_reported(project):
    hosted = [
        "try:\n    import google.colab\n    raise SystemExit(3)\nexcept ImportError:\n    pass",
        "from google.colab import drive, files\ndrive.mount('/content/drive')",
        "for name in files.upload().keys():\n    raise SystemExit(4)",
        "from kaggle_secrets import UserSecretsClient\nimport os",
        "os.environ['KEY'] = UserSecretsClient().get_secret('key')",
        "%load_ext no_such_extension\n%tensorflow_version 2.x",
    ]
    save(project, SETUP, "\n".join(hosted), "%%R\nplot(1)", DEFINITION, ONE_PASS)
    report = project.fix("n.ipynb")
    assert report.exit_code == 0, str(report)
    assert [note.split("`")[:2] for note in report.notes if "Skipped" in note] == [
        ["n.ipynb:cell 3:7: Skipped ", "google.colab.drive.mount()"],
        ["n.ipynb:cell 3:8: Skipped ", "google.colab.files.upload()"],
        ["n.ipynb:cell 3:8: Skipped ", "google.colab.files.upload.keys()"],
        ["n.ipynb:cell 3:12: Skipped ", "kaggle_secrets.UserSecretsClient()"],
        ["n.ipynb:cell 3:12: Skipped ", "kaggle_secrets.UserSecretsClient.get_secret()"],
        ["n.ipynb:cell 3:13: Skipped ", "%load_ext no_such_extension"],
        ["n.ipynb:cell 3:14: Skipped ", "%tensorflow_version 2.x"],
        ["n.ipynb:cell 4:1: Skipped ", "%%R"],
    ]


def test_no_installer_runs(project, monkeypatch):
    project.write("bin/pip", b"#!/bin/sh\necho pip ran\nexit 1\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{project.root / 'bin'}{os.pathsep}{os.environ['PATH']}")
    lines = [
        "!pip install -q a \\\n    b",
        "assert _exit_code == 0",
        "%pip install c",
        "said = !echo before && pip install d | cat; echo after",
        "assert said == ['before', 'after'], said",
        "import os, subprocess",
        "subprocess.check_call(['pip', 'install', 'e'])",
        "assert os.system('pip uninstall f') == 0",
        "y = w.exp(); y += 1; y.sum().backward()",
    ]
    save(project, SETUP, "%%bash\nset -e\npip install g", "\n".join(lines))
    report = project.fix("n.ipynb")
    assert (report.exit_code, report.findings[0].write.line) == (0, 10), str(report)
    places = [note.split(": ")[0] for note in report.notes if "installed packages" in note]
    assert places == ["n.ipynb:cell 3:1", *(f"n.ipynb:cell 4:{line}" for line in (1, 4, 5, 8, 9))]


@pytest.mark.parametrize("broken", ["with torch.no_grad():\n    plot(w)", "def unfinished(:"])
def test_a_broken_cell_after_the_training_is_reported(project, broken):
    save(project, SETUP, DEFINITION, ONE_PASS, broken)
    report = project.fix("n.ipynb")
    assert (report.exit_code, report.written) == (0, ("n.ipynb",)), str(report)
    assert "cell 5" in next(note for note in report.notes if "fails after the training" in note)


def test_a_broken_cell_that_would_train_is_never_clean(project):
    tune = "def step():\n    w.sum().backward()\n\ndef tune():\n    step()"
    save(project, SETUP, tune, "w.sum().backward()", "load_data()\ntune()")
    assert project.check("n.ipynb").exit_code == 2


def test_a_repair_may_not_break_a_later_cell(project):
    faulty = "y = w.exp()\nglobals()['kept'] = y\ny += 1\ny.sum().backward()"
    save(project, SETUP, faulty, "assert kept is y")
    project.fix("n.ipynb")
    namespace = {}
    exec("import torch\nw = torch.ones(3, requires_grad=True)", namespace)
    exec("".join(json.loads(project.read("n.ipynb"))["cells"][2]["source"]), namespace)
    assert namespace["kept"] is namespace["y"]


@pytest.mark.parametrize("shown", ["1 / 0", "w.exp().add_(1).sum().backward()"])
def test_a_cell_that_is_tagged_to_fail(project, shown):
    save(project, SETUP, shown, DEFINITION, ONE_PASS, tags=["raises-exception"])
    report = project.fix("n.ipynb")
    assert (report.exit_code, [finding.write.cell for finding in report.findings]) == (0, [4]), str(report)
