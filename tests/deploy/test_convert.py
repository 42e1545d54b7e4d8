"""`odin convert`, from each of its sources."""

import os
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

from odin import backend as K, cli, deploy, nnet as N
from tests.deploy.c.building import CC, STRICT, command, runs
from tests.deploy.test_onnx import _in_a_new_folder
from tests.deploy.test_onnx_cells import loop_ops
from tests.helpers import assert_same, normal

__all__ = ["_in_a_new_folder"]


@pytest.fixture
def convert(capsys):
    """Run the command, which must end with that `status`, and give what it printed."""

    def run(arguments, status=0):
        assert cli.main(["convert", *arguments.split()]) == status
        return " ".join("".join(capsys.readouterr()).split())

    return run


def write_onnx(nodes, inputs, outputs):
    typed = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [2]) for name in names]
        for names in (inputs, outputs)
    ]
    onnx.save(helper.make_model(helper.make_graph(nodes, "graph", *typed)), "source.onnx")


def test_it_prints_what_the_c_takes(convert):
    net = N.Sequence([N.Conv(16, 3, pad="causal"), N.GRU(32), N.Dense(16)])
    net(normal(1, 5, 8))
    deploy.export_layer("net.safetensors", net, (None, None, 8))
    printed = convert("net.safetensors net.c --shape x=1,5,8")
    matrices = 3 * 8 * 16 + (16 + 32) * 96 + 32 * 16
    biases = 16 + 96  # the two of 16 zeros are stored once
    assert f"weights {4 * (matrices + biases):,} bytes" in printed
    assert f"state {4 * (2 * 8 + 32)} bytes: 'conv_0', 'gru_0'" in printed
    assert f"a run {5 * matrices:,} multiply-adds" in printed
    scratch = re.search(r"scratch\[(\d+)\]", Path("net.h").read_text())[1]
    assert f"scratch {int(scratch):,} bytes" in printed


def test_a_run_of_an_onnx_file_stands_alone_unless_it_is_a_piece_of_time(convert):
    x = K.placeholder((None, None, 2))
    net = N.Sequence([N.Conv(3, 2, pad="causal"), N.LSTM(4)])
    deploy.export("net.safetensors", {"x": x}, {"y": net(x)})
    convert("net.safetensors net.onnx")
    for options in ("x=1,4,2", "x=1,1,2 --no-time"):
        assert "none, so each run stands alone" in convert(f"net.onnx net.c --shape {options}")
    for options in ("x=1,1,2", "x=1,4,2 --time x=1"):
        assert "'pad_0', 'lstm_0', 'lstm_1'" in convert(f"net.onnx net.c --shape {options}")
    convert("net.onnx again.safetensors --time x=1")
    data = normal(1, 8, 2, dtype="float32")
    found = runs(deploy.Model("again.safetensors"), [{"x": data[:, :4]}, {"x": data[:, 4:]}])
    assert_same(np.hstack([y["y"] for _, y in found]), net(data).eval(), 1e-5)


def test_one_step_of_an_onnx_file_that_cannot_stream_does_not_forget_in_silence(convert):
    x, mask = K.placeholder((None, None, 2)), K.placeholder((None, None), "bool")
    deploy.export(
        "net.safetensors", {"x": x, "mask": mask}, {"y": N.GRU(2, backwards=True)(x, mask=mask)}
    )
    convert("net.safetensors net.onnx")
    for shapes in ("--shape x=1,1,2", "--shape x=1,1,2 --shape mask=1,1"):
        assert "--no-time" in convert(f"net.onnx net.c {shapes}", 1)
    assert "stands alone" in convert("net.onnx net.c --shape x=1,1,2 --no-time")


def test_a_state_of_an_onnx_file_stays_listed_though_its_runs_look_ahead(convert):
    x, h = K.placeholder((None, 2)), K.placeholder((2,))
    last, _ = K.scan(lambda h, x: (K.sin(h + x), None), h, x, reverse=True)
    deploy.export("net.safetensors", {"x": x, "h": h}, {"last": last})
    convert("net.safetensors net.onnx")
    convert("net.onnx listed.onnx --state h=last")
    assert deploy.from_onnx("listed.onnx").states == {"h": "last"}


@pytest.mark.parametrize("source", ["source.onnx", "source.safetensors"])
def test_states_and_constants(convert, source):
    nodes = [
        helper.make_node("Mul", ["x", "gain"], ["y"]),
        helper.make_node("Add", ["y", "h"], ["sum"]),
    ]
    write_onnx(nodes, ["x", "gain", "h"], ["y", "sum"])
    convert("source.onnx source.safetensors")
    convert(f"{source} out.safetensors --state h=sum --constant gain=[2,0.5]")
    model = deploy.Model("out.safetensors")
    stream = model.stream()
    assert list(model.inputs) == ["x", "h"]
    assert [stream(x=[1, 4])["sum"].tolist() for _ in range(2)] == [[2, 2], [4, 4]]
    for options, message in [
        ("--state h=total", "maps 'h' to 'total'"),
        ("--state h=sum --state h=y", "twice"),
        ("--constant gian=1", "'gian'"),
        ("--shape gian=2", "'gian'"),
        ("--constant gain=[1,2,3]", "must have shape (2,)"),
        ("--time x=0", "must be a free axis"),
        ("--time x=0 --no-time", "contradict"),
    ]:
        assert message in convert(f"{source} out.c {options}", 1)
    with pytest.raises(SystemExit):
        convert(f"{source} out.c --constant gain=two")
    assert not Path("out.c").exists()


def test_names_from_a_file_stay_text(convert):
    names = ["a*/b", "int", "a.b", "a_b", "a/*b", "a%2A/b", "x" * 80 + "1", "x" * 80 + "2"]
    write_onnx([helper.make_node("Sum", names, ["??/"])], names, ["??/"])
    convert("source.onnx int.c")
    command(*CC, *STRICT, "-c", "int.c", folder=".")
    shown = re.findall(r"int_INPUT\d_SIZE 2 /\* (\S+): ", Path("int.h").read_text())
    assert shown == ["a%2A/b", "int", "a.b", "a_b", "a/%2Ab", "a%252A/b", *names[-2:]]


def test_a_file_that_cannot_be_read_is_one_error(convert):
    nodes = [helper.make_node("NonZero", ["x"], ["a"]), helper.make_node("Unique", ["x"], ["y"])]
    write_onnx(nodes, ["x"], ["y"])
    assert re.search("NonZero.*Unique", convert("source.onnx out.c", 1))
    Path("cut.onnx").write_bytes(Path("source.onnx").read_bytes()[:30])
    assert "damaged" in convert("cut.onnx out.c", 1)
    assert "No such file" in convert("absent.onnx out.c", 1)
    assert "the model itself" in convert("source.onnx ./source.onnx", 1)
    assert sorted(os.listdir()) == ["cut.onnx", "source.onnx"]


@pytest.mark.parametrize("source", ["net.keras", "saved"])
def test_a_keras_file_and_a_savedmodel_from_tensorflow(convert, source):
    import keras

    x, h = keras.Input((None, 2), name="x"), keras.Input((3,), name="h")
    y, last = keras.layers.GRU(3, return_sequences=True, return_state=True)(x, h)
    net = keras.Model([x, h], {"y": y, "last": last})
    (net.save if source == "net.keras" else net.export)(source)
    assert "12 bytes: 'h'" in convert(f"{source} net.c --state h=last --shape x=1,1,2")
    convert(f"{source} net.onnx --state h=last")
    assert loop_ops("net.onnx") == {"GRU": 1}
    feed = {"x": normal(2, 5, 2, dtype="float32"), "h": normal(2, 3, dtype="float32")}
    (found,) = onnxruntime.InferenceSession("net.onnx").run(["y"], feed)
    assert_same(found, net([*feed.values()])["y"].numpy(), 1e-5)


def test_delay_lets_the_c_look_ahead(convert):
    x = K.placeholder((None, None, 2))
    deploy.export("net.safetensors", {"x": x}, {"y": N.Conv(2, 5, pad="same")(x)})
    deploy.Model("net.safetensors").to_onnx("net.onnx")
    for source in ("net.safetensors", "net.onnx"):
        assert "delay" in convert(f"{source} net.c --shape x=1,1,2", status=1)
        assert "delay 2 steps" in convert(f"{source} net.c --shape x=1,1,2 --delay")
        assert "net_DELAY 2" in Path("net.h").read_text()
    assert "only for C" in convert("net.safetensors other.onnx --delay", status=1)
