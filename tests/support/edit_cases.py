"""Reads tests/fixtures/edits/RULE.toml: programs with the facts that a run would have found. Needs no torch.

Each table is a case. Its `program` is a diff: the lines with `-` are only in the program before the rule's first
edit, and those with `+` only after it. `files` holds the rest of the project. Instead of a diff, a case may have
`refused`, the words of the obstacle, or `offered = false`. A table `defaults` gives keys to all the cases.
`prelude` stands above the program. Each of a case's `variants` is a case, with more code below the prelude.

The facts name code by its text, with `@2` for the second place that has this text:

- `write`, `saved`, `origin`, `backward`: a place, or a stack of them with the innermost first. `holders`: the names of
  the tensor there. `kind`, `saver` and `saved_result` are as in `Fault`.
- `layer`: where the layer that wrote was built. `is_contiguous` is as in `Write`.
- `networks`, `optimizers`, `schedulers`: each name with letters that stand for its parameters. `wanted`,
  `updated`, `foreign`, `needs_saved` and `spans_iterations` are as in `Training`.
- `carriers`: tables with the fields of `CarriedTensor`.

A line that ends in `# not run` was not reached.
"""

import ast
import re
from dataclasses import dataclass
from pathlib import Path

import tomllib

from depinplace_codemods import rules
from depinplace_codemods.facts.faults import Backward, Fault, Frame, Kind, Layer, Write
from depinplace_codemods.facts.places import Site, Unit
from depinplace_codemods.facts.training import CarriedTensor, Form, Named, Role, Training
from depinplace_codemods.source.project import Project
from depinplace_codemods.source.text import Edited

FOLDER = Path(__file__).parents[1] / "fixtures" / "edits"
HEADER = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
MAIN = Unit("/project/train.py")
_ROLES = {"networks": Role.NETWORK, "optimizers": Role.OPTIMIZER, "schedulers": Role.SCHEDULER}


def all_cases():
    cases = {}
    for path in sorted(FOLDER.glob("*.toml")):
        tables = tomllib.loads(path.read_text())
        defaults = tables.pop("defaults", {})
        for name, table in tables.items():
            cases |= _variants(path.stem, name, defaults | table)
    return cases


def _variants(rule, name, facts):
    if "variants" not in facts:
        return {f"{rule}: {name}": Case(rule, facts)}
    cases = {}
    for variant, text in facts["variants"].items():
        prelude = facts.get("prelude", "") + text + "\n"
        cases[f"{rule}: {name}: {variant}"] = Case(rule, facts | {"prelude": prelude})
    return cases


@dataclass
class Case:
    rule: str
    facts: dict

    def _version(self, without):
        lines = [line[1:] for line in self.facts["program"].splitlines() if not line.startswith(without)]
        return HEADER + self.facts.get("prelude", "") + "\n".join(lines) + "\n"

    @property
    def before(self):
        return self._version(without="+")

    @property
    def after(self):
        return self._version(without="-")

    def edits(self):
        """Those of this case's rule, best first."""
        texts = {MAIN: self.before}
        for name, text in self.facts.get("files", {}).items():
            texts[Unit(f"/project/{name}")] = HEADER + text
        project = Project(texts.__getitem__)
        for unit in texts:
            project.add(unit)
        project.loaded = {MAIN}
        project.faults = [self._fault()]
        found = rules.candidates(project.faults[0], project)
        assert project.failures == []
        return [edit for edit in found if edit.rule == self.rule]

    def edited(self, edit):
        return Edited(self.before, edit.changes).text

    def _fault(self):
        facts = self.facts
        layer = Layer("ReLU", self._sites("layer"), flag_position=0) if "layer" in facts else None
        backward = Backward(self._stack("backward"), self._training()) if "backward" in facts else None
        return Fault(
            Kind(facts.get("kind", Kind.OVERWRITTEN)),
            Write(
                self._stack("write"),
                "",
                is_update="updated" in facts,
                layer=layer,
                is_contiguous=facts.get("is_contiguous", True),
            ),
            saved=self._stack("saved"),
            origin=self._stack("origin"),
            saver=facts.get("saver", ""),
            saved_result=facts.get("saved_result", False),
            backward=backward,
            carriers=tuple(map(_carrier, facts.get("carriers", ()))),
        )

    def _stack(self, key):
        holders = frozenset(self.facts.get("holders", ()))
        return tuple(
            Frame(site, frozenset() if depth else holders) for depth, site in enumerate(self._sites(key))
        )

    def _sites(self, key):
        texts = self.facts.get(key, [])
        return tuple(_site_of(self.before, text) for text in ([texts] if isinstance(texts, str) else texts))

    def _training(self):
        facts = self.facts
        names = {}
        for key, role in _ROLES.items():
            for name, letters in facts.get(key, {}).items():
                built_at = self._construction_of(name) if role is Role.OPTIMIZER else None
                names[name] = Named(role, _parameters(letters), built_at)
        lines = enumerate(self.before.splitlines(), 1)
        reached = frozenset((MAIN, number) for number, line in lines if not line.endswith("# not run"))
        depth = len(self._sites("backward"))
        return Training(
            names=(names,) * depth,
            wanted=_parameters(facts.get("wanted", "")),
            updated=_parameters(facts.get("updated", "")),
            foreign=(frozenset(facts.get("foreign", ())),) * depth,
            behind_saved=_parameters(
                facts.get("updated" if facts.get("needs_saved") is False else "wanted", "")
            ),
            spans_iterations=facts.get("spans_iterations", False),
            lines_stepped=reached,
            lines_built=reached,
        )

    def _construction_of(self, name):
        for node in ast.walk(ast.parse(self.before)):
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
                return _site(node.value.body if isinstance(node.value, ast.IfExp) else node.value)
        return None


def _parameters(letters):
    return frozenset(map(ord, letters))


def _carrier(table):
    fields = {"depth": 0, "rebound": False, "sole_path": False} | table
    fields["form"] = Form[table.get("form", "tensor").upper()]
    fields["upstream"] = frozenset(table.get("upstream", [table["name"]]))
    fields["networks"] = tuple(table.get("networks", ()))
    return CarriedTensor(**fields)


def _site_of(program, place):
    text, count = re.fullmatch(r"(.*?)(?:@(\d+))?", place, re.DOTALL).groups()
    nodes = [node for node in ast.walk(ast.parse(program)) if isinstance(node, ast.expr | ast.stmt)]
    sites = {_site(node) for node in nodes if ast.get_source_segment(program, node) == text}
    return sorted(sites)[int(count or 1) - 1]


def _site(node):
    return Site(MAIN, node.lineno, node.end_lineno, node.col_offset, node.end_col_offset)
