"""The examples in the manual are run."""

import ast
import dataclasses
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import typer

from depinplace import cli, findings
from depinplace.report.kinds import KINDS
from depinplace_codemods.facts.faults import Kind
from depinplace_codemods.rules import RULES, name_of
from programs import TRAIN

ROOT = Path(__file__).parents[2]
REPAIRS = (ROOT / "docs/repairs.md").read_text()


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, flags=re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("rule", [name_of(rule) for rule, _ in RULES])
def test_each_rule_makes_the_edit_that_the_manual_shows(project, rule):
    (start,) = blocks(REPAIRS, "python")
    lines = blocks(REPAIRS.partition(f"### {rule}\n")[2], "diff")[0].splitlines(keepends=True)
    before, after = (start + "".join(line[1:] for line in lines if line[0] != mark) for mark in "+-")
    project.write("train.py", before, header="")
    report = project.fix("train.py", unsafe_fixes=True, use=(rule,) if f"--use {rule}" in REPAIRS else ())
    assert project.read("train.py") == after, str(report)
    assert {finding.repair.rule for finding in report.findings} == {rule}


def test_each_kind_is_described():
    faults = (ROOT / "docs/faults.md").read_text()
    assert set(KINDS) == set(Kind) == set(re.findall(r"^\| `([a-z-]+)` \|", faults, flags=re.MULTILINE))


def test_the_python_and_the_settings_in_the_manual(block):
    usage = (ROOT / "docs/usage.md").read_text()
    for code in blocks(usage, "python"):
        exec(code, {})
    block.write("train.py", TRAIN.replace("optimizer", "# optimizer"), header="")
    for settings in blocks(usage, "toml"):
        block.write("pyproject.toml", settings.encode())
        assert [target.status for target in block.check().targets] == ["faulty"] * settings.count("[[")


@pytest.mark.parametrize("example", sorted(path.name for path in (ROOT / "examples").glob("*.py")))
def test_each_example_is_repaired_by_the_command_in_its_docstring(project, example):
    shutil.copytree(ROOT / "examples", "examples")
    words = shlex.split(project.read(f"examples/{example}").split('"""')[1])
    entry = words[words.index("--entry") + 1] if "--entry" in words else None
    before = project.tree()
    report = project.fix(words[2], "--dry-run" in words, "--unsafe-fixes" in words, entry=entry)
    assert ([finding.repair.status for finding in report.findings], project.tree()) == (["proposed"], before)


def test_the_tutorial_shows_what_happens(project):
    tutorial = (ROOT / "docs/tutorial.md").read_text()
    shutil.copy(ROOT / "examples/gan.py", project.root)
    assert blocks(tutorial, "python")[0] in project.read("gan.py")
    report = project.fix("gan.py")
    assert blocks(tutorial, "diff")[0] in report.diff
    for shown in blocks(tutorial, "text"):
        assert shown.rstrip() in str(report)
    project.write("pyproject.toml", blocks(tutorial, "toml")[0].encode())
    assert "no fault in the first 200 steps" in str(project.check())
    assert project.tree().keys() == {"gan.py", "pyproject.toml"}


def test_troubleshooting_quotes_messages_that_exist():
    strings = []
    for file in (ROOT / "src").rglob("*.py"):
        nodes = ast.walk(ast.parse(file.read_bytes()))
        strings += [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
    quotes = re.findall(r'^### "(.*)"', (ROOT / "docs/troubleshooting.md").read_text(), flags=re.MULTILINE)
    source = "\n".join(strings)
    assert quotes and [quote for quote in quotes if quote not in source] == []


def test_the_picture_shows_todays_output():
    def words(svg):
        return re.findall(r"<text[^>]*>([^<]+)</text>", svg)

    drawn = runpy.run_path(str(ROOT / "docs/terminal.py"))["picture"]()
    assert words(drawn) == words((ROOT / "docs/terminal.svg").read_text(encoding="utf-8"))


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*\]\(docs/(.*)\) \|", (ROOT / "README.md").read_text(), flags=re.MULTILINE)
    assert sorted(listed) == sorted(page.name for page in (ROOT / "docs").glob("*.md"))


def test_usage_names_every_option_and_every_field_of_the_report():
    usage = (ROOT / "docs/usage.md").read_text()
    for option in typer.main.get_command(cli.app).commands["fix"].params:
        if option.param_type_name == "option":
            assert any(flag in usage for flag in (*option.opts, *option.secondary_opts)), option.name
    for record in vars(findings).values():
        if dataclasses.is_dataclass(record):
            assert [
                field.name for field in dataclasses.fields(record) if f"`{field.name}`" not in usage
            ] == []


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), flags=re.MULTILINE)
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings], (
                    f"{page.name}: {anchor}"
                )
