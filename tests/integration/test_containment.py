"""A run sees its own writes. The user's files never do."""

import pytest

from programs import TRAIN

USES_FILES = {
    "open": """
        assert open("old.txt").read() == "old"
        open("old.txt", "a").write("er")
        assert open("old.txt").read() == "older" and os.path.getsize("old.txt") == 5
        with open("new.txt", "x") as file:
            file.write("new")
        assert sorted(glob.glob("*.txt")) == ["new.txt", "old.txt"]
        os.close(os.open("data/a.bin", os.O_WRONLY | os.O_TRUNC))
        io.FileIO("old.txt", "w").close()
    """,
    "folders": """
        os.mkdir("runs")
        Path("runs/1").mkdir()
        Path("runs/1/log").write_text("x")
        assert [str(p) for p in Path("runs").rglob("log")] == ["runs/1/log"]
        os.chdir("runs")
        assert os.getcwd().endswith("project/runs") and open("../old.txt").read() == "old"
        open("inside", "w").close()
        os.chdir("..")
        shutil.rmtree("data")
        assert not os.path.exists("data/a.bin") and "data" not in os.listdir()
        os.makedirs("data")
        assert os.listdir("data") == []
    """,
    "renames and links": """
        os.rename("data", "backup")
        assert open("backup/a.bin").read() == "a" and not os.path.exists("data")
        with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file:
            file.write("atomic")
        os.replace(file.name, "old.txt")
        shutil.copy("old.txt", "copy.txt")
        os.symlink("copy.txt", "latest")
        assert open("latest").read() == "atomic"
        os.remove("old.txt")
        shutil.move(tempfile.mkstemp()[1], "old.txt")
        os.chmod("checkpoint.pt", 0)
    """,
    "through a link": 'open("link.txt", "w").write("x")\nassert open("old.txt").read() == "x"',
    "torch.save": """
        assert open("checkpoint.pt", "rb").read() == b"precious"
        torch.save(model.state_dict(), "checkpoint.pt")
        torch.save(obj=1, f=Path("é.pt"))
        assert torch.load("checkpoint.pt", mmap=True).keys() == {"weight", "bias"}
        if hasattr(torch.jit, "script"):
            torch.jit.save(torch.jit.script(model), "old.txt")
    """,
    "safetensors": """
        from safetensors.torch import load_file, save_file
        save_file(model.state_dict(), "checkpoint.pt")
        assert load_file("checkpoint.pt").keys() == {"weight", "bias"}
    """,
    "numpy, logging, archives and sqlite": """
        import bz2, logging, numpy, sqlite3, tarfile
        numpy.ones(3).tofile("old.txt")
        numpy.savez("data/arrays", a=numpy.ones(2))
        logging.FileHandler("old.txt").emit(logging.makeLogRecord({}))
        bz2.open("checkpoint.pt", "w").close()
        tarfile.open("all.tar", "w").close()
        sqlite3.connect("runs.db").execute("create table t (x)")
    """,
    "outside the project": 'assert open("../outside.txt").read() == "out"\nopen("../outside.txt", "w").close()',
}
IMPORTS = "import glob, io, os, shutil, tempfile\nfrom pathlib import Path\n"


@pytest.fixture
def furnished(project):
    for name, data in {"old.txt": b"old", "data/a.bin": b"a", "checkpoint.pt": b"precious"}.items():
        project.write(name, data)
    (project.root.parent / "outside.txt").write_text("out")
    return project


@pytest.mark.parametrize("name", USES_FILES)
def test_files_keep_their_bytes_and_every_run_starts_from_them(furnished, name):
    if name == "through a link":
        (furnished.root / "link.txt").symlink_to("old.txt")
    furnished.write("train.py", USES_FILES[name], header=TRAIN + IMPORTS)
    before = furnished.tree()
    report = furnished.fix("train.py", dry_run=True)
    assert (report.exit_code, report.runs) == (1, 2) and report.diff, str(report)
    assert furnished.tree() == before
    assert (furnished.root.parent / "outside.txt").read_text() == "out"
    assert not list(furnished.root.rglob("__pycache__"))
