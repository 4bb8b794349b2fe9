import dataclasses
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from reference import FAITHFUL

import gmm_jax as gj
from gmm_jax.data.archive import read_archive, write_archive

ARRAYS = {"means": np.arange(6, dtype="f4").reshape(3, 2), "run/status": np.array(["ok", "é"])}


@pytest.fixture
def path(tmp_path):
    write_archive(tmp_path / "m", "model", 2, {"columns": ["é"], "k": np.int64(3)}, ARRAYS)
    return tmp_path / "m"


def test_round_trip_at_exactly_the_given_path(path):
    meta, arrays = read_archive(path, "model", newest=3)
    assert meta == {"columns": ["é"], "k": 3}
    assert list(path.parent.iterdir()) == [path]
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(arrays[name], array, strict=True)
        np.testing.assert_array_equal(np.load(path)[name], array)


def test_other_kinds_newer_versions_and_missing_files_are_named(path):
    with pytest.raises(ValueError, match="holds a model, not a study"):
        read_archive(path, "study", 2)
    with pytest.raises(ValueError, match=r"newer.*version 2"):
        read_archive(path, "model", 1)
    with pytest.raises(FileNotFoundError):
        read_archive(path.with_name("absent"), "model", 2)


def test_truncation_and_changed_numbers_are_detected(path):
    whole = path.read_bytes()
    altered = whole.replace(np.float32(5).tobytes(), np.float32(6).tobytes())
    for data in (altered, *(whole[:end] for end in range(0, len(whole), 50))):
        path.write_bytes(data)
        with pytest.raises(ValueError, match="damaged"):
            read_archive(path, "model", 2)


def test_pickles_are_neither_written_nor_read(path):
    objects, before = np.array([{}]), path.read_bytes()
    with pytest.raises(ValueError, match="pickle"):
        write_archive(path, "model", 2, {}, {"a": objects})
    assert path.read_bytes() == before

    np.save(pickled := io.BytesIO(), objects)
    manifest = {"kind": "model", "version": 1, "meta": {}, "arrays": ["a"]}
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("manifest.json", json.dumps(manifest))
        archive.writestr("a.npy", pickled.getvalue())
    with pytest.raises(ValueError, match="damaged"):
        read_archive(path, "model", 2)


def test_a_saved_model_comes_back_whole(tmp_path):
    fit = gj.fit(gj.dataset("iris"), 3)
    fit.save(tmp_path / "model")
    back = gj.load(tmp_path / "model")
    for field in dataclasses.fields(fit):
        ours, theirs = getattr(fit, field.name), getattr(back, field.name)
        np.testing.assert_equal(
            *((vars(ours), vars(theirs)) if field.name == "params" else (ours, theirs))
        )


def test_a_model_in_format_1_still_opens():
    fit = gj.load(Path(__file__).parent / "formats" / "model-1.gmm")
    assert (fit.columns, fit.family, fit.status) == (("eruptions", "waiting"), "full", "converged")
    assert fit.score_samples(FAITHFUL).sum() == pytest.approx(-1130.264, abs=1e-3)


def test_saved_models_keep_their_criteria():
    old, new = (gj.load(Path(__file__).parent / "formats" / f"model-{n}.gmm") for n in (1, 2))
    assert (old.effective_rows, old.bic) == (272, pytest.approx(2322.192, abs=1e-3))
    assert (new.weight, new.effective_rows) == pytest.approx((272, 272 / 1.25))


def test_a_model_with_parts_missing_or_from_a_later_version_is_refused(tmp_path):
    meta, arrays = gj.fit(FAITHFUL, 3).to_arrays()
    for version, kept, cause in [
        (1, arrays | {"means": arrays["means"][:2]}, "damaged"),
        (99, arrays, "newer"),
    ]:
        write_archive(tmp_path / "model", "model", version, meta, kept)
        with pytest.raises(ValueError, match=cause):
            gj.load(tmp_path / "model")
