"""What `torch.cuda` answers under `--emulate`: one device, whose work never waits in a queue."""

from __future__ import annotations

import contextlib
import types
from typing import Any, NoReturn

import torch

from smalti import _core
from smalti._errors import Error
from smalti.compat import _clock, _device

_WITHOUT_EFFECT = (
    "empty_cache init ipc_collect reset_accumulated_memory_stats reset_max_memory_allocated "
    "reset_peak_memory_stats set_per_process_memory_fraction set_stream synchronize"
)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _constant(value: Any) -> Any:
    return lambda *args, **kwargs: value


class Event:
    def __init__(self, enable_timing: bool = False, *args: Any, **kwargs: Any) -> None:
        self._is_timed = enable_timing
        self._time: float | None = None

    def record(self, stream: Any = None) -> None:
        self._time = _clock.now() if self._is_timed else None

    def elapsed_time(self, end_event: Event) -> float:
        if self._time is None or end_event._time is None:
            raise Error("elapsed_time needs two recorded events, made with enable_timing=True")
        return end_event._time - self._time

    synchronize = wait = _nothing
    query = _constant(True)


class Stream(contextlib.AbstractContextManager["Stream"]):
    device, device_index, cuda_stream = torch.device("cuda", 0), 0, 0

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    __init__ = __exit__ = synchronize = wait_event = wait_stream = _nothing
    query = _constant(True)


class _DeviceScope(contextlib.AbstractContextManager["_DeviceScope"]):
    def __init__(self, device: Any) -> None:
        _select(device)

    __exit__ = _nothing


def _select(device: Any) -> None:
    if not isinstance(device, int) or device >= 0:
        names_gpu(device)


def names_gpu(device: Any) -> bool:
    if device is None:
        return False
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and device.index:
        raise Error(f"--emulate has one device, cuda:0, and the program asks for {device}")
    return bool(device.type == "cuda")


class _Generator(torch.Generator):  # type: ignore[misc]
    def __new__(cls, device: Any = "cpu") -> Any:
        return super().__new__(cls, "cpu" if names_gpu(device) else device)


class _DeviceGenerator:
    """A GPU's generator is a seed and a count of what was drawn, which kernels read and advance."""

    def __init__(self) -> None:
        self._seed, self._offset = torch.initial_seed(), 0

    def get_offset(self) -> int:
        return self._offset if self._seed == torch.initial_seed() else 0

    def set_offset(self, offset: int) -> None:
        self._seed, self._offset = torch.initial_seed(), offset

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.default_generator, name)


def _refuse_graph(*args: Any, **kwargs: Any) -> NoReturn:
    raise Error("--emulate has no CUDA graphs: call the kernels directly")


def _refuse_driver() -> NoReturn:
    raise Error(
        "this needs a real GPU: --emulate covers the tensors of the main thread, events, streams "
        "and the device's properties"
    )


def _properties(machine: _core.Machine, name: str) -> types.SimpleNamespace:
    facts, (major, minor) = _core.machine_facts(machine), _device.compute_capability()
    sizes = {memory: size for memory, (size, _) in facts["memories"].items()}
    return types.SimpleNamespace(
        name=name,
        major=major,
        minor=minor,
        multi_processor_count=machine.cores,
        max_threads_per_multi_processor=facts["threads_per_core"],
        warp_size=facts["warp_size"],
        regs_per_multiprocessor=sizes["registers"] // 4,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=machine.shared_bytes_per_block,
        shared_memory_per_multiprocessor=sizes["shared"],
        L2_cache_size=sizes["l2"],
        total_memory=sizes["dram"],
    )


def install(machine: _core.Machine, name: str) -> None:
    properties, stream, generator = _properties(machine, name), Stream(), torch.default_generator
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "current_stream": stream,
        "default_stream": stream,
        "stream": stream,
        "get_device_name": name,
        "get_device_capability": (properties.major, properties.minor),
        "get_device_properties": properties,
        "mem_get_info": (properties.total_memory,) * 2,
    }
    vars(torch.cuda).update(
        {function: _constant(answer) for function, answer in answers.items()},
        **dict.fromkeys(_WITHOUT_EFFECT.split(), _nothing),
        Event=Event,
        Stream=Stream,
        device=_DeviceScope,
        set_device=_select,
        manual_seed=generator.manual_seed,
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda new_state, device=None: generator.set_state(new_state),
        default_generators=(_DeviceGenerator(),),
        _lazy_init=_refuse_driver,
    )
    vars(torch.accelerator).update(
        current_accelerator=_constant(torch.device("cuda")),
        current_device_index=_constant(0),
        current_stream=_constant(stream),
        device_count=_constant(1),
        is_available=_constant(True),
        device_index=_DeviceScope,
        set_device_index=_select,
        synchronize=_nothing,
    )
    vars(torch).update(Generator=_Generator)
    torch.cuda.CUDAGraph.__new__ = _refuse_graph
    start_autocast = torch.autocast.__init__

    def autocast(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        start_autocast(self, device_type, dtype, *args, **kwargs)

    torch.autocast.__init__ = autocast
