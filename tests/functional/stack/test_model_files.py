"""What is copied from a model's folder into the cache, and what the converter is handed."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from cotenant.benchmark.plan.model_copies import ModelCopy
from cotenant.common.errors import InputError
from cotenant.config.hub.folder import folder_digest
from cotenant.stack import model_files

POOLER = {"bert.pooler.dense.weight": np.eye(2), "classifier.weight": np.ones((1, 2))}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = tmp_path / "my model"
    (folder / "1_Pooling").mkdir(parents=True)
    (folder / "config.json").write_text('{"architectures": ["BertForSequenceClassification"]}')
    others = "modeling.py pytorch_model.bin consolidated.safetensors vocab.txt 1_Pooling/own.py"
    for name in [*others.split(), "1_Pooling/config.json"]:
        (folder / name).write_text("{}")
    save_file(POOLER, folder / "model.safetensors")
    return folder


def copy_of(folder, kind=None):
    return ModelCopy(source=str(folder), version=folder_digest(folder), converted_for=kind)


def names_in(folder):
    return {str(each.relative_to(folder)) for each in folder.rglob("[!.]*") if each.is_file()}


def test_a_copy_holds_one_set_of_weights_and_no_code(folder):
    model_files.obtain_model(copy := copy_of(folder))
    expected = {"config.json", "vocab.txt", "1_Pooling/config.json", "model.safetensors"}
    assert names_in(copy.folder) == expected
    assert not (copy.folder / "model.safetensors").is_symlink()


def test_an_index_names_the_weights_but_none_outside_the_folder(folder):
    index = folder / "model.safetensors.index.json"
    (folder / "model.safetensors").rename(folder / "part-1.safetensors")
    index.write_text(json.dumps({"weight_map": {"a": "part-1.safetensors"}}))
    model_files.obtain_model(copy := copy_of(folder))
    assert [each.name for each in copy.folder.glob("*.safetensors")] == ["part-1.safetensors"]
    for shard, reason in (("../x.safetensors", "not its own"), ("part-2.safetensors", "lacks")):
        index.write_text(json.dumps({"weight_map": {"a": "part-1.safetensors", "b": shard}}))
        with pytest.raises(InputError, match=reason):
            model_files.obtain_model(copy_of(folder))


def test_a_folder_that_changed_after_planning_is_refused(folder):
    planned = copy_of(folder)
    (folder / "vocab.txt").write_text("other")
    assert copy_of(folder).folder != planned.folder
    with pytest.raises(InputError, match="has changed"):
        model_files.obtain_model(planned)


def test_pickled_weights_are_refused(folder):
    for each in folder.glob("*.safetensors"):
        each.unlink()
    with pytest.raises(InputError, match="safetensors"):
        model_files.obtain_model(copy_of(folder))


def test_the_converter_gets_no_code_and_a_rerankers_pooler(folder, monkeypatch):
    handed = {}

    def convert(model, source, target, kind):
        handed.update(names=names_in(source), tensors=load_file(source / "model.safetensors"))

    monkeypatch.setattr(model_files, "require_convertible", lambda model, settings: None)
    monkeypatch.setattr(model_files, "convert", convert)
    model_files.obtain_model(copy_of(folder, "rerank"))
    assert {Path(name).suffix for name in handed["names"]} == {".json", ".txt", ".safetensors"}
    assert handed["tensors"]["classifier.dense.weight"].tolist() == [[1, 0], [0, 1]]
    assert load_file(folder / "model.safetensors").keys() == POOLER.keys()
