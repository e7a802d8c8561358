"""What a module with a `_lora_host` method needs to place adapters in a graph of its own."""

from tynx._lora.hosts import Adapter, Target, adapter_names

__all__ = ["Adapter", "Target", "adapter_names"]
