from support.mixed_precision import MixedPrecision


class TestOnNumpy(MixedPrecision):
    name = "numpy"
