"""`--entry`: finding the model, calling it, and the hard places within one."""

import shlex

import pytest
import torch


def test_the_finding_names_the_write_the_save_and_the_run(block):
    report = block.fix("model.py", entry="Block")
    (finding,) = report.findings
    write, saved = finding.write, finding.saved
    assert (write.path, write.line, write.column, write.end_column) == ("model.py", 13, 9, 28)
    assert (saved.source[saved.column - 1 : saved.end_column - 1], finding.saved_by) == (
        "self.second(h)",
        "addmm",
    )
    assert (report.exit_code, report.runs, report.harmless, report.written) == (0, 2, 1, ("model.py",))
    assert report.targets[0].backwards == 3


def test_the_printed_flags_can_be_pasted(project):
    source = """
        class Tagger(nn.Module):
            def __init__(self, vocabulary, d_model, heads):
                super().__init__()
                self.embed = nn.Embedding(vocabulary, d_model)
                self.attend = nn.MultiheadAttention(d_model, heads, batch_first=True)

            def forward(self, ids):
                h = self.embed(ids)
                h += self.attend(h, h, h)[0]
                return h
    """
    project.write("model.py", source)
    flags = shlex.split(project.check("model.py", entry="Tagger").targets[0].flags)
    assert flags[::2] == ["--init", "--input"]
    assert project.fix("model.py", entry="Tagger", init=flags[1], inputs=(flags[3],)).exit_code == 0


@pytest.mark.parametrize("target", ["pkg/nets/model.py", "pkg.nets.model"])
@pytest.mark.parametrize("entry", ["Model", "build", "instance"])
def test_a_fault_in_another_file_of_the_package(block, target, entry):
    block.write("pkg/__init__.py", b"")
    block.write("pkg/layers.py", block.read("model.py").encode())
    block.write("settings.py", b"WIDTH = 4")
    source = """
        import dataclasses
        from settings import WIDTH
        from ..layers import Block

        @dataclasses.dataclass
        class Output:
            parts: dict

        class Model(Block):
            def forward(self, x):
                return Output({"a": (None, super().forward(x))})

        def build():
            return Model(WIDTH)

        instance = build()
    """
    block.write("pkg/nets/model.py", source)
    report = block.fix(target, entry=entry)
    assert (report.exit_code, report.written) == (0, ("pkg/layers.py",)), str(report)


def test_a_file_that_only_defines_modules_has_each_checked(block):
    more = """

class Fine(nn.Module):
    def forward(self, x):
        return x.sin()


class Impossible(nn.Module):
    def forward(self, x):
        raise ValueError("never")
"""
    block.write("model.py", block.read("model.py") + more, header="")
    report = block.fix("model.py")
    assert [(t.name.split()[-1], t.status) for t in report.targets] == [
        ("Block", "faulty"),
        ("Fine", "clean"),
        ("Impossible", "unchecked"),
    ]
    assert (report.exit_code, report.written) == (2, ("model.py",))
    assert "--input" in report.targets[2].error


def test_state_that_faults_from_the_second_call(project):
    source = """
        class Bank(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("mean", torch.ones(4))
                self.calls = 0

            def forward(self, x):
                y = x * self.mean if self.calls else x
                self.mean.lerp_(x.detach().mean(0), 0.5)
                self.calls += 1
                return y
    """
    project.write("model.py", source)
    assert project.fix("model.py", entry="Bank", inputs=("3x4",)).exit_code == 0
    assert "x * self.mean.clone()" in project.read("model.py")


def test_options_decide_what_is_reached(project):
    source = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.scale = nn.Parameter(torch.Tensor(4))  # never initialised

            def forward(self, x):
                gate = x.sigmoid()
                if self.training:
                    gate *= 2
                return gate + self.scale
    """
    project.write("model.py", source)
    assert project.check("model.py", entry="Net", eval=True).exit_code == 0
    assert project.check("model.py", entry="Net", input_grad=False).exit_code == 0
    assert project.fix("model.py", entry="Net").findings[0].repaired


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_the_line_inside_a_scripted_function(project):
    source = """
        @torch.jit.script
        def walls(u: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
            u[:, 0] = u[:, 0] * (1 - x[:, 0] ** 2)
            return u

        class Pinn(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = nn.Sequential(nn.Linear(2, 2), nn.Tanh())

            def forward(self, x):
                u = walls(self.net(x), x)
                return torch.autograd.grad(u.sum(), x, create_graph=True)[0]
    """
    project.write("model.py", source)
    report = project.fix("model.py", entry="Pinn", eval=True)
    assert report.exit_code == 0, str(report)
    assert [finding.write.source.strip()[:7] for finding in report.findings] == ["u[:, 0]"]
    assert "saved_tensors_hooks" not in report.diff


def test_a_compiled_model_is_traced_eagerly_and_run_compiled(block):
    block.write(
        "model.py", block.read("model.py") + "\nfast = torch.compile(Block(), backend='aot_eager')\n", ""
    )
    report = block.fix("model.py", entry="fast", inputs=("3x4",))
    assert report.exit_code == 0, str(report)
    assert [found.check for found in report.verifications] == ["plain", "compiled"]


def test_a_fault_inside_torch_func_is_said_to_be_untraceable(project):
    project.write("train.py", "torch.func.grad(lambda t: t.exp().add_(1).sum())(torch.ones(2))")
    report = project.check("train.py")
    assert report.exit_code == 2
    assert "cannot be traced" in str(report) and "torch.func" in str(report)


def test_a_missing_private_api_is_never_clean(project, monkeypatch):
    project.write("train.py", "torch.ones(1, requires_grad=True).sum().backward()")
    project.write("site/sitecustomize.py", "del torch._C._IncludeDispatchKeyGuard")
    monkeypatch.setenv("PYTHONPATH", "site")
    report = project.check(command=("python", "train.py"))
    assert report.exit_code == 2
    assert "lacks torch._C._IncludeDispatchKeyGuard" in str(report)
