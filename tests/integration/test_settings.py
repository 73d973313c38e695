"""`[tool.depinplace]`, and several targets in one call."""

import pytest

ENTRY = '[[tool.depinplace.targets]]\npath = "model.py"\nentry = "Block"\n'


def configure(project, text):
    project.write("pyproject.toml", text.encode())


def test_a_shared_file_gets_one_repair_that_holds_for_every_target(project):
    project.write("ops.py", "def bump(t):\n    t += t.sin()\n    return t")
    start = "import ops\nh = torch.ones(2, requires_grad=True) * 2\n"
    project.write("a.py", f"{start}ops.bump(h).sum().backward()")
    assert "t = t + t.sin()" in project.fix("a.py", dry_run=True).diff
    project.write("b.py", f"{start}(ops.bump(h) * h).sum().backward()")
    configure(project, "".join(f'[[tool.depinplace.targets]]\npath = "{name}.py"\n' for name in "ab"))
    report = project.fix()
    assert (report.exit_code, [finding.targets for finding in report.findings]) == (0, [("a.py", "b.py")])
    assert "t += t.clone().sin()" in project.read("ops.py")


def test_a_broken_target_does_not_hide_the_others(block, monkeypatch):
    configure(block, f'\ufeff[[tool.depinplace.targets]]\r\ncommand = "no-such-program --fast"\r\n{ENTRY}')
    block.write("docs/index.md", b"")
    monkeypatch.chdir("docs")
    report = block.fix()
    assert [target.status for target in report.targets] == ["unchecked", "faulty"]
    assert (report.exit_code, report.written) == (2, ("../model.py",))


def test_a_file_that_a_broken_target_uses_is_not_edited(block):
    block.write("train.py", "import model\nraise SystemExit(3)")
    configure(block, f'{ENTRY}[[tool.depinplace.targets]]\npath = "train.py"\n')
    report = block.fix()
    assert (report.exit_code, report.written, len(report.findings)) == (2, (), 1)


def test_flags_win(block):
    configure(block, f'{ENTRY}steps = 5\ninput = ["7x4"]\n')
    (target,) = block.check(steps=2).targets
    assert (target.backwards, target.flags) == (2, "--input 7x4")


@pytest.mark.parametrize("pattern", ["model.py", "*.py", "**/model.py", "./model.py"])
def test_an_excluded_file_is_reported_and_never_edited(block, pattern):
    configure(block, f'[tool.depinplace]\nexclude = ["{pattern}"]\n{ENTRY}')
    report = block.fix()
    assert (report.exit_code, report.written) == (1, ())
    assert "the settings exclude it" in str(report)


def test_the_ignore_comment(block):
    source = (
        block.read("model.py")
        .replace("second(h)", "second(h)  # depinplace: ignore")
        .replace("h * 2", "h.exp()")
    )
    block.write("model.py", source, header="")
    report = block.fix("model.py", entry="Block")
    assert (report.exit_code, report.suppressed, len(report.findings)) == (0, 1, 1)
    assert block.read("model.py") == source.replace("y += 1", "y = y + 1")
    assert "1 finding suppressed" in str(report)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[tool.depinplace]\nexlude = []", "Unknown key 'exlude'"),
        (f"{ENTRY}step = 1", "Unknown key 'step' in target 1"),
        (f"{ENTRY}steps = true", "must be an integer"),
        (f'{ENTRY}command = "x"', "either 'path' or 'command'"),
        ("[tool.depinplace", "Cannot read pyproject.toml"),
    ],
)
def test_bad_settings(project, text, said):
    configure(project, text)
    report = project.check()
    assert report.exit_code == 2 and said in report.error
