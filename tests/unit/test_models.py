"""Tests the shapes that each kind of `--model` gives, and the errors for bad ones."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from safetensors.torch import save_file

from gradwire.errors import UsageError
from gradwire.models.builtin import MODULES
from gradwire.models.replicas import make_replica
from gradwire.models.resolve import load_shapes

GPT2 = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "parameters", "inputs", "outputs"),
    [
        ("mlp", 10_020_874, (2, 784), (2, 10)),
        ("mlp-small", 203_530, (2, 784), (2, 10)),
        ("resnet18", 11_689_512, (2, 3, 224, 224), (2, 1000)),
        ("resnet50", 25_557_032, (2, 3, 224, 224), (2, 1000)),
        ("resnet101", 44_549_160, (2, 3, 224, 224), (2, 1000)),
        ("resnet152", 60_192_808, (2, 3, 224, 224), (2, 1000)),
        ("vgg16", 138_357_544, (2, 3, 224, 224), (2, 1000)),
        ("transformer", 18_914_304, (2, 16, 512), (2, 16, 512)),
    ],
)
def test_built_in_models(name, parameters, inputs, outputs):
    assert sum(load_shapes(name).counts) == parameters
    with torch.device("meta"):
        assert MODULES[name]()(torch.empty(inputs)).shape == outputs


def test_the_transformer_uses_the_given_seq_len_and_dtype():
    replica = make_replica("transformer", 0, 0, 2, torch.device("cpu"), 4, "bfloat16")
    batch = next(iter(replica.batches))
    assert (batch["inputs"].shape, batch["labels"].shape) == ((2, 4, 512), (8,))
    assert replica.loss(replica.module, batch).dtype == torch.bfloat16


def test_tfcnn_names():
    assert sum(load_shapes("tfcnn:vgg16").counts) == 138_357_544 + 4097  # 1001 outputs
    assert load_shapes("tfcnn:alexnet") == load_shapes("tfcnn:imagenet/alexnet")
    assert load_shapes("tfcnn:alexnet") != load_shapes("tfcnn:cifar10/alexnet")
    assert load_shapes("inception3") == load_shapes("tfcnn:inception3")


@pytest.mark.slow
def test_hf_folder_counts_tied_weights_once(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GPT2))
    assert sum(load_shapes(f"hf:{tmp_path}").counts) == 124_439_808
    (tmp_path / "config.json").write_text(json.dumps({**GPT2, "tie_word_embeddings": False}))
    assert sum(load_shapes(f"hf:{tmp_path}").counts) == 124_439_808 + 50257 * 768


@pytest.mark.slow
def test_hf_counts_a_head_that_the_config_unties(tmp_path):
    config = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}
    counts = []
    for tied in (True, False):
        (tmp_path / "config.json").write_text(json.dumps({**config, "tie_word_embeddings": tied}))
        counts.append(sum(load_shapes(f"hf:{tmp_path}").counts))
    assert counts == [60_506_624, 60_506_624 + 32128 * 512]


def test_hf_never_runs_remote_code(tmp_path):
    config = {"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "novel.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UsageError, match="never runs"):
        load_shapes(f"hf:{tmp_path}")
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_hf_by_name_fetches_only_the_config(tmp_path):
    fetched, body = [], json.dumps({**GPT2, "n_layer": 1}).encode()

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path.endswith("/config.json") else 404)
            self.send_header("ETag", '"1"')
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()

        def do_GET(self):
            fetched.append(self.path)
            self.do_HEAD()
            self.wfile.write(body)

    code = "from gradwire.models.resolve import *; print(sum(load_shapes('hf:a/b').counts))"
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        command = [sys.executable, "-c", code]
        run = subprocess.run(command, env=os.environ | hub, capture_output=True, timeout=200)
        server.shutdown()
    assert run.stdout == b"46473216\n", run.stderr
    assert [path for path in fetched if "/a/b/" in path] == ["/a/b/resolve/main/config.json"]


def test_safetensors_and_their_index(tmp_path):
    first = {"h.10.w": torch.ones(3, 4), "h.9.w": torch.ones(5, dtype=torch.bfloat16)}
    second = {"bn.running_mean": torch.ones(7), "bn.steps": torch.tensor(1), "a": torch.ones(())}
    save_file(first, tmp_path / "1.safetensors")
    save_file(second, tmp_path / "2.safetensors")
    assert load_shapes(str(tmp_path / "1.safetensors")).counts == [5, 12]
    index = tmp_path / "model.safetensors.index.json"
    files = dict.fromkeys(first, "1.safetensors") | dict.fromkeys(second, "2.safetensors")
    index.write_text(json.dumps({"weight_map": files}))
    assert load_shapes(str(index)).counts == [1, 5, 12]
    (tmp_path / "2.safetensors").unlink()
    with pytest.raises(UsageError, match=r"no file .*2\.safetensors"):
        load_shapes(str(index))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_shapes(tmp_path, encoding):
    (tmp_path / "m.json").write_text("[[3, 4],\r\n [5.0], []]", encoding=encoding)
    assert load_shapes(str(tmp_path / "m.json")).counts == [12, 5, 1]


USER_CODE = """
import types
from torch import nn
from neighbour import WIDTH

def tied():
    model = nn.Sequential(nn.Embedding(10, WIDTH), nn.Linear(WIDTH, 10), nn.Linear(10, 3))
    model[1].weight = model[0].weight
    model[2].weight.requires_grad_(False)
    return model.bfloat16()

def creator(worker, device):
    layer = nn.Linear(2, 3)
    layer.weight.sum().item()
    return types.SimpleNamespace(module=layer)

def broken():
    raise KeyError("oops")

def needs_arguments(width, depth): ...
def nothing(): ...
"""


def test_the_users_own_callable(tmp_path, monkeypatch):
    (tmp_path / "own_net.py").write_text(USER_CODE)
    (tmp_path / "neighbour.py").write_text("WIDTH = 4")
    shapes = load_shapes(f"{tmp_path}/own_net.py:tied")
    assert (shapes.counts, shapes.dtype) == ([40, 10, 3], "bfloat16")
    monkeypatch.chdir(tmp_path)
    assert load_shapes("own_net:creator").counts == [6, 3]
    for name, text in [
        ("own_net.py:broken", r"KeyError: 'oops' at own_net.py:18"),
        ("own_net.py:needs_arguments", "must take no arguments"),
        ("own_net.py:nothing", "returned NoneType"),
        ("own_net.py:absent", "has no attribute 'absent'"),
        ("own_net.py", "own_net.py:FUNCTION"),
        ("absent.py:f", "no file absent.py"),
        ("absent.module:f", "No module named 'absent'"),
    ]:
        with pytest.raises(UsageError, match=text):
            load_shapes(name)


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        ("resnet5", None, "did you mean resnet50"),
        ("owner/name", None, "did you mean hf:owner/name"),
        ("tfcnn:nope", None, "the names are alexnet"),
        ("hf:./absent", None, "no folder"),
        ("hf:.", None, "no config.json"),
        ("model.pt", None, "pickle"),
        ("~nobody-here/m.json", None, "No such file"),
        ("absent.json", None, "No such file"),
        ("m.json", "[[1, 2]", "as JSON"),
        ("m.json", "[" * 100_000, "as JSON"),
        ("m.json", "[]", "no trainable"),
        ("m.json", "[3, 4]", "entry 1"),
        ("m.json", "[[3], [-1]]", "entry 2"),
        ("m.json", "[[true]]", "entry 1"),
        ("m.json", "[[1.5]]", "entry 1"),
        ("m.json", "[[Infinity]]", "entry 1"),
        ("m.json", '{"model_type": "gpt2"}', "use --model hf:"),
        ("m.json", '{"weight_map": 3}', "broken weight_map"),
        ("m.safetensors", "version https://git-lfs", "LFS pointer"),
        ("m.safetensors", "", "download it again"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_model_raises_a_one_line_error(tmp_path, monkeypatch, name, content, text):
    monkeypatch.chdir(tmp_path)
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(UsageError, match=text) as caught:
        load_shapes(name)
    assert "\n" not in str(caught.value)
