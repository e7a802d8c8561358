"""Datasets, samplers and the loader that batches them."""

from tynx.utils.data._collate import default_collate
from tynx.utils.data._csv import CSVDataset
from tynx.utils.data._images import ImageFolder
from tynx.utils.data._sources import IDXDataset, NPZDataset
from tynx.utils.data.dataloader import DataLoader
from tynx.utils.data.dataset import (
    ConcatDataset,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    random_split,
)
from tynx.utils.data.distributed import DistributedSampler
from tynx.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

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
