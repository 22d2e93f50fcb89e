"""Saving and loading is exact and atomic, and loading detects corruption and executes no code."""

import json
import os
import stat

import numpy as np
import pytest

import fastreg as fr
from fastreg._serialization.json_file import compute_checksum
from tests.serialization.cases import (
    FIT_FACTORIES,
    ROW_INDEX,
    TABLE,
    collect_fit_values,
    make_fit,
    update_accumulator,
)

pytest.importorskip("formulaic")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.json"


def collect_value_bytes(fit):
    return {name: np.asarray(value).tobytes() for name, value in collect_fit_values(fit).items()}


def write_with_valid_checksum(path, document):
    path.write_text(json.dumps(document | {"sha256": compute_checksum(document["content"])}))


@pytest.mark.parametrize("name", FIT_FACTORIES)
def test_a_fit_round_trips_bitwise_through_strict_json(name, path):
    fit = make_fit(name)
    fit.save(path)
    document = json.loads(path.read_text("ascii"), parse_constant=pytest.fail)
    path.write_text(json.dumps(document, indent=2, sort_keys=True))
    loaded = fr.load(str(path))
    assert collect_value_bytes(loaded) == collect_value_bytes(fit)
    assert str(loaded.summary()) == str(fit.summary())
    assert loaded._spec == fit._spec._replace(tol=loaded._spec.tol, max_iter=loaded._spec.max_iter)
    if (covariance := fit._solution.robust_covariance) is not None:
        np.testing.assert_array_equal(loaded._solution.robust_covariance.meat, covariance.meat)
        assert loaded._solution.robust_covariance.n_clusters == covariance.n_clusters
    for field in set(fit._solution.__slots__) - {"condition", "degeneracy", "robust_covariance"}:
        np.testing.assert_array_equal(getattr(loaded._solution, field), getattr(fit._solution, field), field)
    with pytest.raises(ValueError, match="read-only"):
        loaded.params[0] = 0


def test_a_loaded_accumulator_resumes_with_bitwise_equal_results(path):
    fr.Accumulator().save(path)
    accumulator = update_accumulator(
        update_accumulator(fr.load(path), ROW_INDEX % 3 == 0), ROW_INDEX % 3 == 2
    )
    accumulator.save(path)
    resumed = update_accumulator(fr.load(path), ROW_INDEX % 3 == 1)
    assert collect_value_bytes(resumed.fit()) == collect_value_bytes(
        update_accumulator(accumulator, ROW_INDEX % 3 == 1).fit()
    )
    assert resumed.n_rows == 48


def test_a_failed_save_keeps_the_old_file_and_leaves_no_temporary_file(path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space.*saved\.json"):
        make_fit("array").save(path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and links")
def test_saving_over_a_file_keeps_its_permissions_and_its_links(path):
    path.touch(0o600)
    (link := path.with_name("latest.json")).symlink_to(path)
    make_fit("array").save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert fr.load(path).n_obs == 48


def test_a_formula_that_calls_the_users_code_is_not_saved(path):
    def user_transform(z):
        return z / (1 + z)

    for model in (
        fr.ols("y ~ user_transform(z)", data=TABLE),
        fr.Accumulator().update("y ~ user_transform(z)", data=TABLE),
    ):
        with pytest.raises(ValueError, match=r"cannot be saved.*user_transform"):
            model.save(path)
    assert list(path.parent.iterdir()) == []


@pytest.mark.parametrize(
    ("modify_text", "message"),
    [
        (lambda text: "", "corrupt.*not valid JSON"),
        (lambda text: text[:-20], "corrupt.*not valid JSON"),
        (lambda text: "[" * 100_000, "corrupt.*not valid JSON"),
        (lambda text: "[1, 2]", "not a fit or an accumulator"),
        (lambda text: text.replace('"version": 1', '"version": 3'), "version 3.*newer.*upgrade"),
        (lambda text: text.replace('"version": 1', '"version": "1"'), "corrupt.*'version'"),
        (lambda text: text.replace('"kind": "fit"', '"kind": "accumulator"'), "corrupt"),
        (lambda text: text.replace('"n_obs": 48', '"n_obs": 49'), "corrupt.*checksum"),
    ],
)
def test_a_corrupt_or_newer_file_raises_with_its_path(modify_text, message, path):
    make_fit("array").save(path)
    path.write_text(modify_text(path.read_text()))
    with pytest.raises(ValueError, match=rf"saved\.json.*{message}"):
        fr.load(path)


@pytest.mark.parametrize("name", ["degenerate", "targets", "accumulator"])
def test_each_field_is_checked_even_if_the_checksum_matches(name, path):
    (update_accumulator(fr.Accumulator(), ROW_INDEX) if name == "accumulator" else make_fit(name)).save(path)
    document = json.loads(path.read_text())
    content = document["content"]
    sections = [content] + [
        part for key, part in content.items() if isinstance(part, dict) and key != "schema"
    ]
    for section, key in [(part, name) for part in sections for name in part if part[name] is not None]:
        value = section[key]
        for invalid_value in [
            "wrong",
            {},
            [[[[1.0]]]],
            *([[*value, "wrong"]] if isinstance(value, list) else []),
        ]:
            section[key] = invalid_value
            write_with_valid_checksum(path, document)
            with pytest.raises(ValueError, match=r"saved\.json. is corrupt: "):
                fr.load(path)
        section[key] = value


@pytest.mark.parametrize("code", ["I(open({!r}, 'w') and z)", "np.save({!r}, z)", "z.tofile({!r})"])
def test_code_in_a_file_is_rejected(code, path):
    marker_path = path.with_name("ran.npy")
    fr.ols("y ~ log(z)", data=TABLE).save(path)
    document = json.loads(path.read_text())
    document["content"]["schema"]["factors"][0]["name"] = code.format(str(marker_path))
    write_with_valid_checksum(path, document)
    with pytest.raises(ValueError, match="listed transforms"):
        fr.load(path)
    assert not marker_path.exists()


def test_the_options_of_a_saved_category_are_never_evaluated(path):
    marker_path = path.with_name("ran")
    for model in fr.ols("y ~ C(rooms)", data=TABLE), fr.Accumulator().update("y ~ C(rooms)", data=TABLE):
        model.save(path)
        document = json.loads(path.read_text())
        document["content"]["schema"]["factors"][0]["name"] = f"C(rooms, open({str(marker_path)!r}, 'w'))"
        write_with_valid_checksum(path, document)
        loaded = fr.load(path)
        fit = loaded if isinstance(loaded, fr.Fit) else (loaded + loaded).fit()
        assert fit.predict({"rooms": 1}) == pytest.approx(TABLE["y"][TABLE["rooms"] == 1].mean())
    assert not marker_path.exists()
