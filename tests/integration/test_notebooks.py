import json
import subprocess

import nbformat
import pytest

SETUP = "%env MODE=fast\n!false\n%matplotlib inline\nimport torch\nw = torch.ones(3, requires_grad=True)"
DEFINITION = "\n\ndef f(x):\n    y = x.exp()  # é\n    y += 1\n    return y"
TRAINING = "%%time\nfor step in range(10**9):\n    f(w).sum().backward()"


def notebook(*sources):
    cells = [nbformat.v4.new_markdown_cell("# Título"), *map(nbformat.v4.new_code_cell, sources)]
    cells[1].outputs = [nbformat.v4.new_output("stream", text='    "source": ["y += 1"]\n')]
    return json.loads(
        nbformat.writes(nbformat.v4.new_notebook(cells=cells, metadata={"colab": {"name": "x"}}))
    )


def as_one_string(content):
    for cell in content["cells"]:
        cell["source"] = "".join(cell["source"])
    return json.dumps(content)


LAYOUTS = {
    "Jupyter": lambda content: json.dumps(content, indent=1, ensure_ascii=False) + "\n",
    "Colab": lambda content: json.dumps(content, indent=2, ensure_ascii=False),
    "VS Code on Windows": lambda content: "\ufeff" + json.dumps(content, indent=4).replace("\n", "\r\n"),
    "Kaggle": as_one_string,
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
    assert "pip install ipython nbformat" in str(project.check("n.ipynb"))
