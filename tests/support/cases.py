"""The programs under tests/fixtures/rules, and the repairs that are expected of them.

A case is a script `NAME.py`, or a folder `NAME/` with a `train.py`. Beside it lie:

- `NAME.diff`: a line for each finding, with its kind and rule, and then the diff.
  `pytest --update-diffs` writes these files. Read what changed before you commit it.
- `NAME.meant.py`, where the program as written has no numbers to compare with: the program as it was meant.

A program that reads `--other` from its arguments is repaired without that flag, and compared with it too.
"""

from dataclasses import dataclass
from pathlib import Path

import oracle
from programs import FIXTURES

RULES = FIXTURES / "rules"
OTHER_PATH = "--other"


@dataclass(frozen=True)
class Case:
    path: Path

    @property
    def files(self):
        if self.path.is_dir():
            return {file.name: file.read_text() for file in sorted(self.path.glob("*.py"))}
        return {oracle.SCRIPT: self.path.read_text()}

    def copy_to(self, project):
        for name, text in self.files.items():
            project.write(name, text, header="")

    def files_in(self, project):
        return {name: project.read(name) for name in self.files}

    def assert_same_numbers(self, project):
        repaired = self.files_in(project)
        meant = self.path.with_suffix(".meant.py")
        if meant.exists():
            oracle.assert_close(oracle.observe(repaired), oracle.observe(meant.read_text()))
            return
        oracle.assert_same_program(repaired, self.files)
        if OTHER_PATH in self.files[oracle.SCRIPT]:
            oracle.assert_same_on_another_path(repaired, self.files, [OTHER_PATH])

    def assert_expected_diff(self, report, update):
        expected = self.path.with_suffix(".diff")
        if update:
            expected.write_text(_summary(report))
        assert _summary(report) == expected.read_text(), (
            f"If this is right, use --update-diffs:\n{_summary(report)}"
        )


def named(name):
    return Case(RULES / f"{name}.py")


def in_folder(folder):
    """The cases of a folder, by their names."""
    cases = {}
    for path in sorted((RULES / folder).iterdir()):
        if path.suffixes == [".py"] or (path / oracle.SCRIPT).exists():
            cases[path.stem] = Case(path)
    return cases


def _summary(report):
    lines = []
    for finding in report.findings:
        rule = finding.repair.rule if finding.repair else "no repair"
        lines.append(f"{finding.kind}: {rule}\n")
    return "".join(lines) + "\n" + report.diff
