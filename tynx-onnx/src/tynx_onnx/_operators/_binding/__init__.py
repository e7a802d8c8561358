"""How a node meets its lowering: the registry, signatures and calls."""
