"""The kernels. Each module writes the WGSL of one family, for any shape and layout."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def consecutive(*ranks: int) -> list[range]:
    """Groups of neighbouring axes, with this many in each."""
    ends = [sum(ranks[: i + 1]) for i in range(len(ranks))]
    return [range(end - rank, end) for rank, end in zip(ranks, ends, strict=True)]
