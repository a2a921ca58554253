"""An accelerator without hardware. Its tensors hold real values on the CPU, and follow CUDA's rules.

Registering a backend cannot be undone, so `install` belongs in a process of its own.
"""

import functools

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "simulated"
AVAILABLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
# torch's docs list these as having no deterministic CUDA kernel.
IRREPRODUCIBLE = {"aten::median.dim", "aten::nanmedian.dim", "aten::kthvalue", "aten::histc"}
_registrations = []


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {
            "strides": values.stride(),
            "storage_offset": values.storage_offset(),
            "dtype": values.dtype,
        }
        with torch.inference_mode(values.is_inference()):
            tensor = cls._make_wrapper_subclass(cls, values.shape, device=f"{NAME}:0", **layout)
        tensor.on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        # Inference mode hands over composite operators whole.
        if operator.overloadpacket is torch.ops.aten.to:
            return operator.decompose(*args, **kwargs or {})
        return _on_host(operator, *args, **kwargs or {})

    # These read a tensor's storage, which a wrapper lacks.

    def __repr__(self):
        return f"{self.on_host} on {NAME}"

    def tolist(self):
        return self.on_host.tolist()

    def data_ptr(self):
        return self.on_host.data_ptr()

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        memo[id(self)] = self.detach().clone()
        if isinstance(self, torch.nn.Parameter):
            memo[id(self)] = torch.nn.Parameter(memo[id(self)], self.requires_grad)
        return memo[id(self)]


def _check_rules(operator, args, kwargs):
    name = operator.name()
    if torch.are_deterministic_algorithms_enabled() and (
        name in IRREPRODUCIBLE or (name == "aten::cumsum" and args[0].is_floating_point())
    ):
        raise RuntimeError(f"{name} has no deterministic implementation on this device")
    if name in ("aten::index.Tensor", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_"):
        # A device tensor may be indexed from the CPU.
        args = (args[0], *args[2:]) if isinstance(args[0], DeviceTensor) else args
    strangers = [t for t in tree_leaves((args, kwargs)) if torch.is_tensor(t) and t.is_cpu and t.ndim]
    if strangers and name not in ("aten::copy_", "aten::_to_copy", "aten::_new_zeros_with_same_feature_meta"):
        raise RuntimeError(f"{name} got tensors on two devices, {NAME} and cpu")


def _on_host(operator, *args, **kwargs):
    _check_rules(operator, args, kwargs)
    plain = tree_map_only(DeviceTensor, lambda tensor: tensor.on_host, (args, kwargs))
    plain_args, plain_kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), plain)
    result = operator(*plain_args, **plain_kwargs)
    if kwargs.get("device") == torch.device("cpu"):
        return result
    result = tree_map_only(torch.Tensor, DeviceTensor, result)
    if operator._schema.is_mutable and "_foreach_" not in operator.name():
        return return_and_correct_aliasing(operator, args, kwargs, result)
    return result


def _upload(source, target, non_blocking=False):
    target.on_host.copy_(source)
    return target


@functools.cache
def install():
    """Returns the device."""

    class Backend(backend_registration._DummyBackendModule):
        get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])
        get_rng_state = staticmethod(lambda device=None: torch.get_rng_state())
        set_rng_state = staticmethod(lambda state, device=None: torch.set_rng_state(state))

    backend_registration._setup_privateuseone_for_python_backend(NAME, Backend())
    torch.autograd.set_multithreading_enabled(False)
    # Operators that take no tensor, such as `zeros`, never reach `__torch_dispatch__`.
    _registrations.extend(torch.library.Library(namespace, "IMPL") for namespace in ("_", "aten"))
    _registrations[0].fallback(_on_host, "PrivateUse1")
    _registrations[1].impl("_copy_from", _upload, "PrivateUse1")
    return torch.device(NAME, 0)


class _AnyDevice(CPUAccelerator):
    def setup_device(self, device):
        pass


def trainer_options(device):
    if device.type == "cuda":
        return {"accelerator": "cuda", "devices": 1}
    return {"accelerator": "auto", "strategy": SingleDeviceStrategy(device, accelerator=_AnyDevice())}
