"""A decode loop written by hand, for any runtime with ONNX Runtime's interface."""

import json

import numpy as np
import onnxruntime

WINDOW_ROOM = 8


def oracle(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(str(path), options)


def head_sizes(folder):
    """By the name of a cache input, the size that the builder's graph leaves open."""
    size = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]["head_size"]
    return lambda name: size


class Loop:
    """Call it with the next tokens of one sequence, for all the model's outputs by name."""

    def __init__(self, session, head_size=None, fixed=None):
        self.session, self.length, self.cache = session, 0, dict(fixed or {})
        self.inputs = {each.name: each for each in session.get_inputs()}
        for name, each in self.inputs.items():
            if name.startswith("past") and name not in self.cache:
                sizes = {"batch_size": 1, "past_sliding_length": WINDOW_ROOM}
                sizes["kv_cache_dim"] = head_size and head_size(name)
                shape = [n if isinstance(n, int) else sizes.get(n, 0) for n in each.shape]
                self.cache[name] = np.zeros(shape, np.float32)

    def __call__(self, tokens):
        start, self.length = self.length, self.length + len(tokens)
        positions = np.arange(start, self.length)[None]
        if "position_ids" in self.inputs and len(self.inputs["position_ids"].shape) == 3:
            positions = np.stack([positions] * 3)
        is_narrow = self.inputs["input_ids"].type == "tensor(int32)"
        feed = {
            "input_ids": np.array([tokens], np.int32 if is_narrow else np.int64),
            "attention_mask": np.ones((1, self.length), np.int64),
            "position_ids": positions,
            "use_cache_branch": np.array([start > 0]),
            **self.cache,
        }
        results = self.session.run(None, {name: feed[name] for name in self.inputs})
        named = dict(zip([each.name for each in self.session.get_outputs()], results, strict=True))
        for name in self.cache:
            present = name.replace("past_key_values", "present").replace("past", "present")
            self.cache[name] = named.get(present, self.cache[name])
        return named

    def greedy(self, prompt, count):
        tokens = []
        for _ in range(count):
            tokens.append(int(self(tokens[-1:] or prompt)["logits"][0, -1].argmax()))
        return tokens
