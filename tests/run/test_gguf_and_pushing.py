"""`export --gguf` and `export --push`, from a run. The Hub's own client talks to a mock on loopback."""

import json
import shutil

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

import burnish
from burnish.errors import BurnishError
from tests import tiny
from tests.run.mock_hub import HANG_UP, Repository, mock_hub
from tests.training.runs import PAIRS, write_rows


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pushing")
    start = tiny.write_llama(folder / "start", num_hidden_layers=1)
    # Older releases of Transformers save such paths.
    options = json.loads((start / "tokenizer_config.json").read_text())
    options |= {"name_or_path": str(start), "tokenizer_file": str(start / "tokenizer.json")}
    (start / "tokenizer_config.json").write_text(json.dumps(options))
    recipe = {
        "task": "text-generation",
        "out": folder / "run",
        "model.name": start,
        "model.add_tokens": ["<new>"],
        "data.train": write_rows(folder / "rows.jsonl", PAIRS[:2]),
        "data.system": "Count.",
        "decode.stop": ["99"],
        "lora.rank": 2,
        "optimizer.learning_rate": 0.1,
        "optimizer.schedule": "constant",
        "train.steps": 1,
        "train.batch_size": 2,
    }
    return burnish.train(recipe).folder


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    with mock_hub(monkeypatch) as server:
        yield server


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_gguf_export_is_the_merged_model_in_float16_with_a_modelfile_and_a_card(run, hub, command, tmp_path):
    assert command("export", run, "out", "--gguf").status == 0
    files = files_in(tmp_path / "out")
    assert sorted(files) == ["Modelfile", "README.md", "model.gguf"]
    assert b'SYSTEM """Count."""' in files["Modelfile"]
    assert b'PARAMETER stop """99"""' in files["Modelfile"]
    assert b"library_name: gguf" in files["README.md"]

    written = {tensor.name: tensor.data for tensor in gguf.GGUFReader(tmp_path / "out/model.gguf").tensors}
    merged = load_file(run / "model/model.safetensors")
    pairs = {"blk.0.attn_v.weight": "layers.0.self_attn.v_proj", "token_embd.weight": "embed_tokens"}
    for name, ours in pairs.items():
        np.testing.assert_array_equal(written[name], merged[f"model.{ours}.weight"].astype(np.float16), strict=True)
    assert hub.received == []


def test_a_model_is_refused_before_its_weights_are_read(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    for config in copy.rglob("config.json"):
        config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_act": "relu"}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("burnish.models.loading.read_weights", pytest.fail)
        with pytest.raises(BurnishError, match="hidden_act"):
            burnish.export(copy, tmp_path / "out", gguf=True)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"gguf": True, "adapter": True}, "Remove --adapter or --gguf"),
        ({"dtype": "q8_0"}, "add --gguf"),
        ({"gguf": True, "dtype": "q4_0"}, "one of float16, bfloat16, q8_0"),
        ({"public": True}, "Add --push"),
        ({"push": "a/b/c"}, "should name a repository"),
        ({"push": ""}, "should name a repository"),
    ],
)
def test_options_that_cannot_work_are_refused_before_anything_is_written(options, complaint, run, hub, tmp_path):
    with pytest.raises(BurnishError, match=complaint):
        burnish.export(run, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
    assert hub.received == []


@pytest.mark.parametrize("options", [{}, {"gguf": True}, {"adapter": True}])
def test_a_push_is_private_and_has_the_card_and_no_local_path(options, run, hub, tmp_path):
    local = files_in(burnish.export(run, tmp_path / "out", push="model", **options))
    repository = hub.repositories["me/model"]
    assert repository.private
    assert repository.files.keys() == local.keys() >= {"README.md"}
    for name, content in repository.files.items():
        has_path = run.parent.name.encode() in local[name]
        assert run.parent.name.encode() not in content
        assert content == local[name] or has_path
    if "adapter" in options:
        assert json.loads(repository.files["adapter_config.json"])["base_model_name_or_path"] is None
        assert json.loads(local["adapter_config.json"])["base_model_name_or_path"] == str(run.parent / "start")


def test_a_public_repository_takes_a_push_only_when_that_is_asked_for(run, hub, command):
    hub.repositories["team/model"] = Repository(private=False)
    refused = command("export", run, "out", "--push", "team/model")
    assert refused.status != 0
    assert "team/model is a public repository" in refused.err
    assert [path for path, _ in hub.received] == ["/api/repos/create", "/api/models/team/model"]

    for name in ("team/model", "team/new"):
        assert command("export", run, "out", "--push", name, "--public").status == 0
        assert "model.safetensors" in hub.repositories[name].files
        assert not hub.repositories[name].private


def test_a_private_repository_stays_so_and_keeps_its_other_files(run, hub, tmp_path, caplog):
    hub.repositories["me/model"] = Repository(private=True, files={"adapter_model.safetensors": b"older"})
    burnish.export(run, tmp_path / "out", push="me/model", public=True)
    assert "stays private" in caplog.text
    assert "still has adapter_model.safetensors" in caplog.text


@pytest.mark.parametrize(
    ("where", "fault", "reason"),
    [
        ("/api/", 401, "hf auth login"),
        ("/commit/", 401, "hf auth login"),
        ("/repos/create", 429, "too many requests"),
        ("/storage/", 429, "too many requests"),
        ("/storage/", HANG_UP, "disconnected"),
        ("/commit/", HANG_UP, "disconnected"),
        ("/commit/", 500, "status 500: Not now"),
    ],
)
def test_a_failed_upload_leaves_the_export_whole_and_the_same_command_then_works(
    where, fault, reason, run, hub, command, tmp_path
):
    words = ("export", run, "out", "--gguf", "--push", "me/model")
    hub.faults[where] = fault
    failed = command(*words)
    (message,) = [line for line in failed.err.splitlines() if "The upload to me/model failed" in line]
    assert failed.status != 0
    assert reason in message
    assert "Traceback" not in failed.err
    assert not any(repository.files for repository in hub.repositories.values())
    left = files_in(tmp_path / "out")

    hub.faults.clear()
    assert command(*words).status == 0
    assert hub.repositories["me/model"].files == left == files_in(tmp_path / "out")


def test_other_files_beside_an_export_are_neither_uploaded_nor_touched(run, hub, tmp_path):
    folder = burnish.export(run, tmp_path / "out")
    exported = files_in(folder)
    (folder / "notes.txt").write_text("mine")
    burnish.export(run, folder, push="me/model")
    assert hub.repositories["me/model"].files.keys() == exported.keys()
    assert files_in(folder) == exported | {"notes.txt": b"mine"}


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({"dtype": "float16"}, "its config.json differs"), ({"gguf": True}, "it lacks Modelfile")],
)
def test_a_folder_with_another_export_is_refused_and_left_alone(options, complaint, run, hub, tmp_path):
    folder = burnish.export(run, tmp_path / "out")
    before = files_in(folder)
    with pytest.raises(BurnishError, match=complaint):
        burnish.export(run, folder, push="me/model", **options)
    assert files_in(folder) == before
    assert hub.received == []


def test_a_folder_of_other_files_is_refused_at_once(run, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(BurnishError, match="is not empty"):
        burnish.export(run, tmp_path, push="me/model")
