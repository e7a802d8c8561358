"""Uses the example add-on where it is installed, and checks it against NumPy."""

import numpy as np
import onnx
from onnx import numpy_helper, parser
from onnx.reference import ReferenceEvaluator

import tynx
from tynx.extend import ShapeError
from tynx_addon_example import snake

generator = np.random.default_rng(0)
x, alpha = generator.normal(size=(5, 3)), generator.uniform(0.5, 2, 3)


def reference(x, alpha):
    return x + np.sin(alpha * x) ** 2 / (alpha + 0.25)


def slopes(dx, dalpha):
    return (reference(x + dx, alpha + dalpha) - reference(x - dx, alpha - dalpha)) / 2e-6


def close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


def gradients(*operands):
    return tynx.autograd.grad(snake(*operands, eps=0.25).sum(), operands)


for function in (gradients, tynx.compile(gradients, fullgraph=True)):
    of_x, of_alpha = function(*(tynx.tensor(each, requires_grad=True) for each in (x, alpha)))
    close(of_x.numpy(), slopes(1e-6, 0))
    close(of_alpha.numpy(), slopes(0, 1e-6).sum(0))

with np.testing.assert_raises_regex(ShapeError, "example.snake: expected alpha to broadcast"):
    snake(tynx.ones(3), tynx.ones(2))

proto = parser.parse_model("""
    <ir_version: 9, opset_import: ["": 20, "com.example": 1]>
    g (float[N, 3] x) => (float[N, 3] y) { y = com.example.Snake<eps = 0.25>(x, alpha) }""")
proto.graph.initializer.append(numpy_helper.from_array(alpha.astype("float32"), "alpha"))
onnx.save(proto, "snake.onnx")
feeds = {"x": x.astype("float32")}
close(tynx.Session("snake.onnx").run(None, feeds)[0], reference(x, alpha))

model = tynx.load("snake.onnx", trainable=["alpha"])
model(tynx.tensor(feeds["x"])).sum().backward()
close(model.get_parameter("alpha").grad.numpy(), slopes(0, 1e-6).sum(0))


class Authored(tynx.nn.Module):
    def forward(self, x):
        return snake(x, tynx.tensor(alpha, dtype=x.dtype), eps=0.25)


tynx.onnx.export(Authored(), tynx.tensor(feeds["x"]), "standard.onnx", input_names=["x"])
close(ReferenceEvaluator("standard.onnx").run(None, feeds)[0], reference(x, alpha))
