"""`save` replaces only a regular file, durably, and keeps its permissions."""

import json
import os
import stat
import subprocess
import sys

import pytest

import fastreg as fr

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")


@pytest.fixture(scope="module")
def fit():
    return fr.ols([0, 1, 2], [1, 3, 6])


def test_a_fifo_receives_the_document_and_stays_in_place(fit, tmp_path):
    path = tmp_path / "fifo"
    os.mkfifo(path)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        fit.save(path)
        assert json.load(reader)["content"]["estimates"]["params"] == fit.params.tolist()
    assert stat.S_ISFIFO(path.stat().st_mode)


@pytest.mark.skipif(os.name == "posix" and os.geteuid() != 0, reason="only root can give a file away")
def test_the_owner_group_and_mode_are_kept_through_a_link(fit, tmp_path):
    path, link = tmp_path / "fit.json", tmp_path / "link.json"
    path.touch(0o640)
    os.chown(path, 1234, 5678)
    link.symlink_to(path)
    fit.save(link)
    status = path.stat()
    assert (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) == (1234, 5678, 0o640)
    assert link.is_symlink() and fr.load(path).n_obs == 3


def test_the_file_is_synced_before_the_rename_and_the_directory_after(fit, tmp_path, monkeypatch):
    path, calls = tmp_path / "fit.json", []
    monkeypatch.setattr(
        os, "fsync", lambda fd: calls.append((stat.S_IFMT(os.fstat(fd).st_mode), path.exists()))
    )
    fit.save(path)
    assert calls == [(stat.S_IFREG, False), (stat.S_IFDIR, True)]


def test_the_checksum_survives_json_tool(fit, tmp_path):
    fit.save(tmp_path / "fit.json")
    command = [sys.executable, "-m", "json.tool", "--sort-keys", "fit.json", "indented.json"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert fr.load(tmp_path / "indented.json").params.tolist() == fit.params.tolist()
