"""Optimizer and scheduler settings, and a small problem, written for tynx and PyTorch alike."""

import numpy as np

OPTIMIZERS = [
    ("SGD", {"lr": 0.05}),
    ("SGD", {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.01}),
    ("SGD", {"lr": 0.02, "momentum": 0.9, "nesterov": True}),
    ("SGD", {"lr": 0.02, "momentum": 0.8, "dampening": 0.3, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-4, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.01, "betas": (0.8, 0.9), "amsgrad": True, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.01, "betas": (0.0, 0.99), "maximize": True, "fused": False}),
    ("AdamW", {"lr": 0.01}),
    ("AdamW", {"lr": 0.01, "weight_decay": 0.3, "amsgrad": True}),
    ("RMSprop", {"lr": 0.002}),
    ("RMSprop", {"lr": 0.001, "momentum": 0.9, "centered": True, "weight_decay": 0.1}),
    ("RMSprop", {"lr": 0.001, "alpha": 0.9, "eps": 1e-3, "maximize": True}),
    ("RAdam", {"lr": 0.01}),
    ("RAdam", {"betas": (0.8, 0.9), "weight_decay": 0.3, "decoupled_weight_decay": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 2}),
    ("Adadelta", {}),
    ("Adadelta", {"lr": 0.5, "rho": 0.8, "eps": 1e-3, "weight_decay": 0.1, "maximize": True}),
    ("Adafactor", {}),
    (
        "Adafactor",
        {"lr": 0.2, "beta2_decay": -0.5, "eps": (1e-3, 0.9), "weight_decay": 0.1, "d": 2},
    ),
]

SCHEDULERS = {
    "step": lambda s, o: s.StepLR(o, 7, 0.5),
    "multistep": lambda s, o: s.MultiStepLR(o, [3, 20, 20, 60], 0.5),
    "exponential": lambda s, o: s.ExponentialLR(o, 0.97),
    "constant": lambda s, o: s.ConstantLR(o, 0.25, 60),
    "linear": lambda s, o: s.LinearLR(o, 0.1, 0.9, 70),
    "polynomial": lambda s, o: s.PolynomialLR(o, 80, 2.0),
    "lambda": lambda s, o: s.LambdaLR(o, [lambda n: 1 / (n + 1), lambda n: 0.9**n]),
    "multiplicative": lambda s, o: s.MultiplicativeLR(o, lambda n: 1 - 1 / (n + 3)),
    "cosine": lambda s, o: s.CosineAnnealingLR(o, 30, 1e-4),
    "restarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 9, eta_min=1e-4),
    "growing restarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 5, 2),
    "cyclic": lambda s, o: s.CyclicLR(o, 0.001, [0.01, 0.02], 7, 12, "triangular2"),
    "cyclic exp": lambda s, o: s.CyclicLR(o, 0.001, 0.02, 9, mode="exp_range", gamma=0.98),
    "cyclic custom": lambda s, o: s.CyclicLR(o, 0.001, 0.02, 9, scale_fn=lambda n: 1 / n),
    "one cycle": lambda s, o: s.OneCycleLR(o, [0.02, 0.01], total_steps=100),
    "three phases": lambda s, o: s.OneCycleLR(
        o, 0.02, epochs=10, steps_per_epoch=11, three_phase=True, anneal_strategy="linear"
    ),
    "sequential": lambda s, o: s.SequentialLR(
        o,
        [s.LinearLR(o, 0.1, 1, 10), s.ConstantLR(o, 0.5, 9), s.CosineAnnealingLR(o, 45)],
        [10, 55],
    ),
    "chained": lambda s, o: s.ChainedScheduler([s.ConstantLR(o, 0.5, 8), s.ExponentialLR(o, 0.98)]),
}


class Problem:
    """A two-layer regression in `library`, with the biases in a group of their own."""

    def __init__(self, library, name, options, dtype="float32"):
        random = np.random.default_rng(0)

        def draw(*shape):
            return library.from_numpy(random.normal(size=shape).astype(dtype))

        self.params = [draw(*shape).requires_grad_() for shape in [(4, 6), (6, 2), (6,), ()]]
        self.batches = [(draw(8, 4), draw(8, 2)) for _ in range(5)]
        self.sign = -1 if options.get("maximize") else 1
        groups = [{"params": self.params[:2]}, {"params": self.params[2:], "lr": 0.003}]
        self.optimizer = getattr(library.optim, name)(groups, **options)
        self.scheduler = None

    def step(self, x, y):
        first, second, bias, shift = self.params
        self.optimizer.zero_grad()
        loss = (((x @ first + bias).tanh() @ second + shift - y) ** 2).mean()
        (loss * self.sign).backward()
        self.optimizer.step()
        if self.scheduler:
            self.scheduler.step()
        return loss.detach()

    def run(self, count, step=None):
        return [(step or self.step)(*self.batches[n % 5]).item() for n in range(count)]

    def weights(self):
        return np.concatenate([param.detach().numpy().reshape(-1) for param in self.params])
