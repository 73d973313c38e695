"""Installed outside the checkout, the tool does the same job."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.util import find_spec
from pathlib import Path

import pytest

from programs import ROOT, TRAIN

SHIPPED = ("pyproject.toml", "README.md", "LICENSE", "src", "codemods")


def run(*command, **options):
    return subprocess.run(
        [str(word) for word in command], check=True, capture_output=True, text=True, **options
    )


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_install(project, tmp_path, monkeypatch, origin):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    source, environment = tmp_path / "source", tmp_path / "environment"
    source.mkdir()
    for name in SHIPPED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", source)
        (requirement,) = (source / "dist").glob("*.whl")
    else:
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-m", "x"],
        ):
            run("git", *words, cwd=source)
        requirement = f"git+{source.as_uri()}"
    # The new environment borrows torch and the rest from this one. A .pth line runs no other .pth file, so
    # the editable install of the checkout stays out of it.
    venv.create(environment)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))
    (packages / "borrowed.pth").write_text(str(Path(find_spec("torch").origin).parents[1]))
    python = environment / "bin" / "python"
    run(
        python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", requirement
    )
    shutil.rmtree(source)

    assert run(python, "-c", "import depinplace; print(depinplace.__file__)").stdout.startswith(str(packages))
    project.write("train.py", TRAIN.replace("optimizer", "# optimizer"), header="")
    target = ["train.py"] if origin == "wheel" else ["--", python, "train.py"]
    assert "+    y = y + 1" in run(environment / "bin" / "depinplace", "fix", *target).stdout
