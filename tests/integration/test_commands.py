"""Any command, with its threads and its Python children."""

import os
import textwrap

import pytest
import torch

from programs import TRAIN

SAVES = 'torch.save(model.state_dict(), "checkpoint.pt")\n'
IN_FUNCTION = "import torch\nfrom torch import nn\n\ndef main(*args):\n" + textwrap.indent(
    TRAIN.split("\n", 3)[3], "    "
)


def assert_repaired(project, report, path):
    assert (report.exit_code, report.written) == (0, (path,)), str(report)
    assert "y = y + 1" in project.read(path)


def test_a_shell_script_that_sets_pythonpath_and_keeps_a_sitecustomize(project):
    project.write("pkg/__init__.py", b"")
    project.write(
        "pkg/train.py",
        f"import builtins, sys\nassert builtins.MINE and sys.argv[1:] == ['1']\n{TRAIN}{SAVES}",
        "",
    )
    project.write("site/sitecustomize.py", b"import builtins\nbuiltins.MINE = True\n")
    project.write("run.sh", b"set -e\nmkdir logs\nPYTHONPATH=site python -m pkg.train 1 > logs/out\n")
    project.write("checkpoint.pt", b"precious")
    before = project.tree()
    report = project.fix(command=("sh", "run.sh"))
    assert_repaired(project, report, "pkg/train.py")
    assert project.tree() == before | {"pkg/train.py": project.read("pkg/train.py").encode()}


@pytest.mark.parametrize("method", ["thread", "fork", "spawn"])
def test_training_in_a_child(project, method):
    start = """
        if __name__ == "__main__":
            import multiprocessing, threading
            child = (threading.Thread if "{0}" == "thread" else multiprocessing.get_context("{0}").Process)(target=main)
            child.start()
            child.join()
    """
    project.write("train.py", start.format(method), header=f"{IN_FUNCTION}    {SAVES}")
    assert_repaired(project, project.fix("train.py"), "train.py")
    assert list(project.tree()) == ["train.py"]


def test_unseeded_randomness_and_dataloader_workers(project):
    source = """
        import random
        import numpy as np

        class Noise(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, index):
                return torch.randn(3).mul_(random.random())

        w = torch.randn(3, requires_grad=True)
        for batch in torch.utils.data.DataLoader(Noise(), batch_size=2, shuffle=True, num_workers=2):
            y = (w * batch * np.random.rand() * np.random.default_rng().random() * random.random()).exp()
            y += 1
            y.sum().backward()
    """
    project.write("train.py", source)
    assert_repaired(project, project.fix("train.py"), "train.py")


def test_pytest_with_an_intended_fault_and_a_long_test(project):
    project.write("library.py", IN_FUNCTION, header="")
    tests = """
        import unittest
        import pytest
        from library import main

        def test_a_long_loop_comes_first():
            while True:
                torch.ones(1, requires_grad=True).sum().backward()

        def test_training():
            main()

        def test_the_guard():
            y = torch.ones(2, requires_grad=True).exp()
            y.add_(1)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                y.sum().backward()

        class Guards(unittest.TestCase):
            def test_leaf(self):
                self.assertRaises(RuntimeError, torch.ones(2, requires_grad=True).add_, 1)
    """
    project.write("test_all.py", tests)
    report = project.fix(command=("pytest", "-q"), steps=3)
    assert_repaired(project, report, "library.py")
    assert (len(report.findings), report.notes) == (1, ())
    assert sorted(project.tree()) == ["library.py", "test_all.py"]


def test_hard_coded_cuda_runs_on_the_cpu(project):
    source = TRAIN.replace("Linear(3, 3)", "Linear(3, 3).cuda().to('cuda:0')").replace(
        "torch.randn(4, 3)", "torch.randn(4, 3, device='cuda').to(0).cuda() + torch.cuda.FloatTensor([1])"
    )
    project.write("train.py", f"{source}torch.cuda.synchronize()\n", header="")
    assert_repaired(project, project.fix("train.py", device="cpu"), "train.py")


def test_lightning(project):
    pytest.importorskip("lightning_utilities")
    source = """
        import lightning

        class Net(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(3, 3)

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())

            def training_step(self, batch, index):
                y = self.layer(batch).sigmoid()
                y += 1
                self.log("loss", y.mean())
                return y.mean()

        trainer = lightning.Trainer(accelerator="cpu", max_epochs=-1)
        trainer.fit(Net(), torch.utils.data.DataLoader(torch.randn(8, 3), batch_size=4))
    """
    project.write("train.py", source)
    report = project.cli("fix", "train.py", "--steps", "5")
    assert report.returncode == 0 and "then stopped it" in report.stderr, report.stderr
    assert list(project.tree()) == ["train.py"]


def test_a_write_inside_an_installed_package_is_only_suggested(project):
    library = project.write(
        "venv/site-packages/gates/__init__.py", "def gate(x):\n    y = x.sigmoid()\n    y += 1\n    return y"
    )
    calls = """
        import sys
        sys.path.append("venv/site-packages")
        from gates import gate
        gate(torch.ones(2, requires_grad=True)).sum().backward()
    """
    project.write("train.py", calls)
    before = project.tree()
    report = project.fix("train.py")
    (finding,) = report.findings
    assert (report.exit_code, project.tree(), report.diff) == (1, before, "")
    assert (finding.write.path, project.root / finding.library.path, finding.library.line) == (
        "train.py",
        library,
        6,
    )
    assert finding.repair.status == "suggested" and "+    y = y + 1" in finding.repair.diff


def test_a_write_by_an_installed_package_is_repaired_at_the_users_line(project):
    project.write("venv/site-packages/scaling.py", "def double(x):\n    return x.mul_(2)")
    calls = """
        import sys
        sys.path.append("venv/site-packages")
        from scaling import double
        y = torch.ones(2, requires_grad=True).exp()
        double(y).sum().backward()
    """
    project.write("train.py", calls)
    report = project.fix("train.py")
    assert (report.exit_code, report.written) == (0, ("train.py",))


RANKS = """
    import os, sys, tempfile
    import torch.distributed as dist
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")

    def train(rank):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
        {wrap}
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        while True:
            y = model(torch.randn(5, 4)).sigmoid()
            {extra}
            optimizer.zero_grad()
            y.mean().backward()
            optimizer.step()

    def spawned(rank, folder):
        dist.init_process_group("gloo", init_method=f"file://{{folder}}/store", rank=rank, world_size=2)
        train(rank)

    if __name__ == "__main__" and "RANK" in os.environ:
        dist.init_process_group("gloo")
        train(dist.get_rank())
    elif __name__ == "__main__":
        torch.multiprocessing.start_processes(spawned, (tempfile.mkdtemp(),), nprocs=2, start_method="{method}")
"""
DDP = "model = nn.parallel.DistributedDataParallel(model)"
distributed = pytest.mark.skipif(
    not torch.distributed.is_available() or os.name != "posix", reason="needs gloo"
)


@distributed
def test_torchrun_finds_a_fault_on_one_rank(project):
    project.write("train.py", RANKS.format(wrap=DDP, extra="if rank == 1: y += 1", method=""))
    command = ("torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2", "train.py")
    report = project.fix(command=command, steps=3)
    assert_repaired(project, report, "train.py")
    assert report.findings[0].ranks == (1,)
    assert report.verifications[0].gradients == 2 * 3 * 6


@distributed
def test_a_collective_that_changes_a_saved_tensor(project):
    project.write("train.py", RANKS.format(wrap=DDP, extra="dist.all_reduce(y.detach())", method="fork"))
    report = project.fix("train.py", steps=2)
    assert report.exit_code == 0, str(report)
    assert [(finding.kind, finding.ranks) for finding in report.findings] == [
        ("silent-wrong-gradient", (0, 1))
    ]


@distributed
@pytest.mark.parametrize("kind", ["DDP", "FSDP2"])
def test_healthy_ranks_are_clean(project, kind):
    if kind == "FSDP2" and not hasattr(pytest.importorskip("torch.distributed.fsdp"), "fully_shard"):
        pytest.skip("this torch has no public FSDP2")
    shard = (
        "from torch.distributed.fsdp import fully_shard; mesh = dist.device_mesh.init_device_mesh('cpu', (2,)); "
        "[fully_shard(part, mesh=mesh) for part in (model[0], model[2], model)]"
    )
    # Older DDP bumps the version of the buffers that it broadcasts, and a second forward really fails there.
    twice = "y = y + model(y).tanh()" if torch.__version__ >= "2.13" else ""
    source = RANKS.format(wrap=DDP if kind == "DDP" else shard, extra=twice, method="fork")
    project.write("train.py", source)
    report = project.fix("train.py", steps=3)
    assert (report.exit_code, report.findings) == (0, ()), str(report)


@distributed
def test_a_rank_that_dies_does_not_hang_the_tool(project):
    project.write(
        "train.py", RANKS.format(wrap=DDP, extra="if rank == 1: os.kill(os.getpid(), 9)", method="fork")
    )
    report = project.check("train.py", timeout=120)
    assert report.exit_code == 2 and "--timeout" not in str(report)
