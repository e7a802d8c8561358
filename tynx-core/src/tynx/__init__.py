"""tynx: the ONNX runtime that trains."""

import math as _math
from typing import TYPE_CHECKING, Any

from tynx import _methods, autograd  # noqa: F401  (_methods completes Tensor)
from tynx._devices import (
    Device,
    available_backends,
    get_default_backend,
    get_num_threads,
    set_default_backend,
    set_num_threads,
    synchronize,
)
from tynx._dtypes import DType as dtype
from tynx._dtypes import (
    bfloat16,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from tynx._dtypes import bool_ as bool
from tynx._engine.state import (
    enable_grad,
    inference_mode,
    is_grad_enabled,
    no_grad,
    set_grad_enabled,
)
from tynx._engine.tensor import Tensor
from tynx._errors import CaptureError, CaptureWarning
from tynx._functions import *  # noqa: F403
from tynx._functions import __all__ as _function_names
from tynx._random import Generator, get_rng_state, initial_seed, manual_seed, seed, set_rng_state

if TYPE_CHECKING:
    from tynx import accelerator as accelerator
    from tynx import amp as amp
    from tynx import backends as backends
    from tynx import cuda as cuda
    from tynx import distributed as distributed
    from tynx import distributions as distributions
    from tynx import linalg as linalg
    from tynx import lora as lora
    from tynx import multiprocessing as multiprocessing
    from tynx import nn as nn
    from tynx import onnx as onnx
    from tynx import optim as optim
    from tynx import ort as ort
    from tynx import profiler as profiler
    from tynx import random as random
    from tynx import serialization as serialization
    from tynx import testing as testing
    from tynx import utils as utils
    from tynx import vision as vision
    from tynx._capture.function import CompiledFunction as CompiledFunction
    from tynx._compile import compile as compile
    from tynx._complex import ComplexTensor as ComplexTensor
    from tynx._complex import polar as polar
    from tynx._complex import view_as_complex as view_as_complex
    from tynx._complex import view_as_real as view_as_real
    from tynx._saving.checkpoints import load_checkpoint as load_checkpoint
    from tynx._saving.checkpoints import save_checkpoint as save_checkpoint
    from tynx._saving.container import CheckpointError as CheckpointError
    from tynx._saving.dispatch import load as load
    from tynx._saving.objects import save as save
    from tynx._spectra import blackman_window as blackman_window
    from tynx._spectra import hamming_window as hamming_window
    from tynx._spectra import hann_window as hann_window
    from tynx._spectra import istft as istft
    from tynx._spectra import stft as stft
    from tynx._trainer.trainer import Trainer as Trainer
    from tynx.amp import autocast as autocast
    from tynx.nn.parameter import Buffer as Buffer
    from tynx.nn.parameter import Parameter as Parameter
    from tynx.onnx import Model as ImportedModel  # noqa: F401
    from tynx.onnx import Session as Session
    from tynx.onnx import load_onnx as load_onnx

__version__ = "0.3.0"

# PyTorch's other names for dtypes, and the constants that it takes from `math`.
double, float, half = float64, float32, float16
long, int, short = int64, int32, int16
e, inf, nan, pi = _math.e, _math.inf, _math.nan, _math.pi
newaxis = None
device = Device
set_default_device = set_default_backend
get_default_device = get_default_backend

__all__ = [
    "CaptureError",
    "CaptureWarning",
    "Device",
    "Generator",
    "Tensor",
    "autograd",
    "available_backends",
    "bfloat16",
    "bool",
    "compile",
    "device",
    "double",
    "dtype",
    "e",
    "enable_grad",
    "float",
    "float16",
    "float32",
    "float64",
    "get_default_backend",
    "get_default_device",
    "get_num_threads",
    "get_rng_state",
    "half",
    "inf",
    "inference_mode",
    "initial_seed",
    "int",
    "int8",
    "int16",
    "int32",
    "int64",
    "is_grad_enabled",
    "long",
    "manual_seed",
    "nan",
    "newaxis",
    "nn",
    "no_grad",
    "optim",
    "pi",
    "seed",
    "set_default_backend",
    "set_default_device",
    "set_grad_enabled",
    "set_num_threads",
    "set_rng_state",
    "short",
    "synchronize",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]
__all__ += _function_names

# Imported on first use, to keep `import tynx` fast: the module that has each, or None for a module.
_LAZY = {
    "Buffer": "tynx.nn.parameter",
    "CheckpointError": "tynx._saving.container",
    "CompiledFunction": "tynx._capture.function",
    "ComplexTensor": "tynx._complex",
    "ImportedModel": "tynx.onnx",
    "Parameter": "tynx.nn.parameter",
    "Session": "tynx.onnx",
    "Trainer": "tynx._trainer.trainer",
    "accelerator": None,
    "amp": None,
    "autocast": "tynx.amp",
    "backends": None,
    "blackman_window": "tynx._spectra",
    "compile": "tynx._compile",
    "cuda": None,
    "distributed": None,
    "distributions": None,
    "hamming_window": "tynx._spectra",
    "hann_window": "tynx._spectra",
    "istft": "tynx._spectra",
    "linalg": None,
    "load": "tynx._saving.dispatch",
    "load_checkpoint": "tynx._saving.checkpoints",
    "load_onnx": "tynx.onnx",
    "lora": None,
    "multiprocessing": None,
    "nn": None,
    "onnx": None,
    "ort": None,
    "optim": None,
    "polar": "tynx._complex",
    "profiler": None,
    "random": None,
    "save": "tynx._saving.objects",
    "save_checkpoint": "tynx._saving.checkpoints",
    "serialization": None,
    "stft": "tynx._spectra",
    "testing": None,
    "utils": None,
    "view_as_complex": "tynx._complex",
    "view_as_real": "tynx._complex",
    "vision": None,
}
_RENAMED = {"ImportedModel": "Model"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        import importlib

        if name not in _LAZY:
            raise AttributeError(f"module 'tynx' has no attribute {name!r}")
        module = importlib.import_module(_LAZY[name] or f"tynx.{name}")
        globals()[name] = getattr(module, _RENAMED.get(name, name)) if _LAZY[name] else module
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__all__, *_LAZY})
