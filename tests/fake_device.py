"""A fake GPU, `fake:0`, on torch's Python PrivateUse1 backend. Each of its tensors wraps a CPU tensor.

Like CUDA it rejects operations that mix devices, and like MPS it rejects float64. A backend cannot be unregistered, so
`register_fake_device` is for a subprocess.
"""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten

DEVICE_TYPE = "fake"
FACTORIES = (
    *("empty.memory_format", "empty_strided", "zeros", "ones", "full", "eye", "eye.m", "scalar_tensor", "linspace"),
    *("arange", "arange.start", "arange.start_step", "rand", "randn", "randint", "randint.low", "randperm"),
)
TRANSFER_OPERATORS = {aten.copy_, aten._to_copy}
INDEX_OPERATORS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}  # these accept CPU indices
# A GPU accumulates these in float32. Most CPUs emulate their half-precision kernels slowly.
MATRIX_OPERATORS = {aten.convolution, aten.convolution_backward, aten.mm, aten.addmm, aten.bmm, aten.baddbmm}
AUTOCAST_OPERATORS = ("conv2d", "linear", "matmul", "scaled_dot_product_attention")
FLOAT32_AUTOCAST_OPERATORS = ("group_norm", "layer_norm")
HALF_DTYPES = (torch.float16, torch.bfloat16)

libraries = []  # a library's kernels are unregistered when it is garbage collected


def map_nested(function, value):
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map_nested(function, item) for item in value)
    if isinstance(value, dict):
        return {key: map_nested(function, item) for key, item in value.items()}
    return function(value)


class FakeDeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    DEVICE = f"{DEVICE_TYPE}:0"
    operation_count = 0

    def __new__(cls, cpu_tensor):
        if cpu_tensor.dtype == torch.float64:
            raise TypeError("the fake device does not support float64")
        layout = {"strides": cpu_tensor.stride(), "storage_offset": cpu_tensor.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, cpu_tensor.shape, dtype=cpu_tensor.dtype, device=cls.DEVICE, **layout)
        tensor.cpu_tensor = cpu_tensor
        return tensor

    def __repr__(self):
        return f"FakeDeviceTensor({self.cpu_tensor})"

    def tolist(self):
        return self.cpu_tensor.tolist()

    def __tensor_flatten__(self):  # so that `Module.to` swaps whole parameters, with their `cpu_tensor`
        return ["cpu_tensor"], None

    @staticmethod
    def __tensor_unflatten__(tensors, context, size, stride):
        return FakeDeviceTensor(tensors["cpu_tensor"])

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        cls.operation_count += 1
        kwargs, packet = kwargs or {}, operator.overloadpacket
        if packet not in TRANSFER_OPERATORS:
            checked_args = (args[0], *args[2:]) if packet in INDEX_OPERATORS else args
            map_nested(lambda value: require_same_device(operator, value), (checked_args, kwargs))
            if operator._schema.is_mutable or packet in INDEX_OPERATORS:
                require_same_device(operator, args[0], allow_scalar=False)
        cpu_args, cpu_kwargs = map_nested(unwrap_value, (args, kwargs))
        if packet in MATRIX_OPERATORS and args[0].dtype == args[1].dtype and args[0].dtype in HALF_DTYPES:
            result = cast_floats(operator(*cast_floats(cpu_args, torch.float32), **cpu_kwargs), args[0].dtype)
        else:
            result = operator(*cpu_args, **cpu_kwargs)
        if torch.Tag.inplace_view in operator.tags:
            return return_and_correct_aliasing(operator, args, kwargs, args[0])
        if operator._schema.is_mutable and result is cpu_args[0]:  # an in-place operator
            return args[0]
        if kwargs.get("device") and kwargs["device"].type != DEVICE_TYPE:
            return result
        return kwargs["out"] if "out" in kwargs else map_nested(wrap_value, result)


def require_same_device(operator, value, allow_scalar=True):
    if isinstance(value, torch.Generator):
        raise RuntimeError(f"{operator} expected a generator on the fake device, but found one on {value.device}")
    if type(value) in (torch.Tensor, torch.nn.Parameter) and (value.ndim or not allow_scalar):
        raise RuntimeError(f"{operator} expected all tensors on the fake device, but found one on {value.device}")


def unwrap_value(value):
    if isinstance(value, torch.device) and value.type == DEVICE_TYPE:
        return torch.device("cpu")
    return value.cpu_tensor if isinstance(value, FakeDeviceTensor) else value


def wrap_value(value):
    return FakeDeviceTensor(value) if isinstance(value, torch.Tensor) else value


def cast_floats(values, dtype):
    return map_nested(lambda x: x.to(dtype) if isinstance(x, torch.Tensor) and x.is_floating_point() else x, values)


def get_operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def create_factory_kernel(name):
    return lambda *args, **kwargs: FakeDeviceTensor(get_operator(name)(*args, **map_nested(unwrap_value, kwargs)))


def create_autocast_kernel(name):
    def run_kernel(*args, **kwargs):
        dtype = torch.get_autocast_dtype(DEVICE_TYPE) if name in AUTOCAST_OPERATORS else torch.float32
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
            return get_operator(name)(*cast_floats(args, dtype), **cast_floats(kwargs, dtype))

    return run_kernel


def copy_from(source, destination, non_blocking=False):
    """`torch.tensor(data, device=...)` copies without calling `__torch_dispatch__`."""
    unwrap_value(destination).copy_(unwrap_value(source))
    return destination


class FakeDeviceModule(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return list(HALF_DTYPES)


def register_fake_device():
    """Make `fake` the default device of acc3d, for the rest of this process."""
    from acc3d import devices

    _setup_privateuseone_for_python_backend(DEVICE_TYPE, FakeDeviceModule())
    kernels, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    libraries.extend([kernels, fallbacks])
    for name in FACTORIES:
        kernels.impl(name, create_factory_kernel(name), "PrivateUse1")
    kernels.impl("_copy_from", copy_from, "PrivateUse1")
    for name in (*AUTOCAST_OPERATORS, *FLOAT32_AUTOCAST_OPERATORS):
        kernels.impl(name, create_autocast_kernel(name), "AutocastPrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    torch.accelerator.synchronize = lambda device=None: None
    torch.accelerator.empty_cache = lambda: None
    devices.GPU_TYPES = (DEVICE_TYPE,)
