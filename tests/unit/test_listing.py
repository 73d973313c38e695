"""Which files belong to a project."""

from pathlib import Path

from depinplace.sources import listing


def listed(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    found = listing.sources_below([str(root)])
    return [Path(path).relative_to(root.resolve()).as_posix() for path in found.paths], found.is_complete


def test_environments_and_hidden_folders_are_left_out(tmp_path):
    others = "env/pyvenv.cfg", "env/lib/module.py", ".cache/module.py", "notes.txt"
    assert listed(tmp_path, "nets/model.py", "lesson.ipynb", *others) == (
        ["lesson.ipynb", "nets/model.py"],
        True,
    )


def test_a_data_set_is_not_read_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "DATA_FILES", 2)
    images = [f"data/{number}.png" for number in range(3)]
    assert listed(tmp_path, "train.py", *images) == (["train.py"], True)


def test_past_the_limit_the_nearest_files_stay_and_the_listing_is_incomplete(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "MOST_SOURCES", 2)
    assert listed(tmp_path, "train.py", "a/model.py", "a/b/layers.py") == (["train.py", "a/model.py"], False)
