"""Datasets, samplers and the loader that batches them."""

from tynx.utils.data._collate import default_collate
from tynx.utils.data._csv import CSVDataset
from tynx.utils.data._datasets import (
    ConcatDataset,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    random_split,
)
from tynx.utils.data._images import ImageFolder
from tynx.utils.data._loader import DataLoader
from tynx.utils.data._samplers import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from tynx.utils.data._sources import IDXDataset, NPZDataset

__all__ = [
    "BatchSampler",
    "CSVDataset",
    "ConcatDataset",
    "DataLoader",
    "Dataset",
    "DistributedSampler",
    "IDXDataset",
    "ImageFolder",
    "IterableDataset",
    "NPZDataset",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "Subset",
    "SubsetRandomSampler",
    "TensorDataset",
    "WeightedRandomSampler",
    "default_collate",
    "random_split",
]
