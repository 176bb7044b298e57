"""An int that fails where a kernel's 32-bit register would wrap."""


class Narrow(int):
    def __new__(cls, value):
        assert -(2**31) <= value < 2**31, f"{value} does not fit in 32 bits"
        return super().__new__(cls, value)

    def __neg__(self):
        return Narrow(-int(self))


def _checked(name):
    return lambda self, other: Narrow(getattr(int, name)(self, other))


for _operation in "add", "sub", "mul", "floordiv":
    for _name in f"__{_operation}__", f"__r{_operation}__":
        setattr(Narrow, _name, _checked(_name))
