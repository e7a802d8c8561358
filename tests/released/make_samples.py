"""Store what a user might keep. Run it with a release installed, and name the folder after that."""

import os
import pickle
import signal
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import tynx
from tynx import _cli, lora, nn

TUNE = ["finetune", "start.onnx", "data.npz", "-o", "tuned.onnx", "--batch-size", "16", "--quiet"]


def authored(bias=True):
    layers = nn.Conv2d(1, 3, 3, bias=bias), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(48, 8), nn.Tanh(), nn.Linear(8, 3)).eval()


def with_narrow_weights():
    """A model that holds each kind of stored value: a parameter, 4-bit codes and a shape."""
    weights = [
        helper.make_tensor("codes", TensorProto.INT4, [6, 6], np.arange(36) % 15 - 7),
        numpy_helper.from_array(np.float32(0.25), "scale"),
        numpy_helper.from_array(np.linspace(-1, 1, 6, dtype=np.float32), "bias"),
        numpy_helper.from_array(np.array([-1, 36]), "shape"),
    ]
    nodes = [
        helper.make_node("DequantizeLinear", ["codes", "scale"], ["w"]),
        helper.make_node("MatMul", ["x", "w"], ["product"]),
        helper.make_node("Add", ["product", "bias"], ["sum"]),
        helper.make_node("Reshape", ["sum", "shape"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    graph = helper.make_graph(nodes, "narrow", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def adapted(model):
    lora.add(model, rank=2)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter)
    return model


def interrupt_a_run():
    # A bias before batch norm has no gradient, so Adam would move it by rounding noise alone.
    images, axes = tynx.zeros(2, 1, 6, 6), {"input": {0: "batch"}}
    tynx.onnx.export(authored(bias=False), images, "start.onnx", dynamic_axes=axes)
    step, steps = tynx.Trainer._step, []

    def interrupted(trainer, batch):
        steps.append(batch)
        if len(steps) == 8:
            signal.raise_signal(signal.SIGINT)
        return step(trainer, batch)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    assert _cli.main(TUNE) == 0
    os.replace("tuned.onnx", "unbroken.onnx")
    tynx.Trainer._step = interrupted
    assert _cli.main(TUNE) == 130
    for curves in Path().glob("*.svg"):
        curves.unlink()


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    tynx.manual_seed(0)
    x = tynx.randn(60, 1, 6, 6)
    np.savez("data.npz", x=x.numpy(), y=x.numpy()[:, 0, 2, :3].argmax(1))
    tynx.onnx.export(authored(), x, "model.onnx", dynamic_axes={"input": {0: "batch"}})
    onnx.checker.check_model("model.onnx")
    models = {
        "authored": authored(),
        "authored-adapted": adapted(authored()),
        "authored-compiled": tynx.compile(authored()),
        "model": tynx.load("model.onnx", trainable="auto"),
        "model-adapted": adapted(tynx.load("model.onnx", trainable="auto")),
        "model-narrow": tynx.load(with_narrow_weights(), trainable="auto"),
    }
    for name, model in models.items():
        Path(f"{name}.pickle").write_bytes(pickle.dumps(model))
    np.savez(
        "outputs.npz", **{name: model(x[:4]).detach().numpy() for name, model in models.items()}
    )
    session = tynx.Session("model.onnx")
    facts = session.get_inputs(), session.get_modelmeta(), tynx.onnx.InvalidModelError("why")
    Path("facts.pickle").write_bytes(pickle.dumps(facts))
    tynx.onnx.convert("model.onnx", "tynx", "converted")
    interrupt_a_run()
