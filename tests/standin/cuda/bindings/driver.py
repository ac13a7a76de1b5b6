import os

from . import machine
from .machine import OK, call


class CUdevice_attribute(machine.Enumeration):
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16


class CUpointer_attribute(machine.Enumeration):
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9


@call
def cuInit(flags):
    assert machine.started_in in (None, os.getpid()), "cuInit after a fork"
    machine.started_in = os.getpid()
    return (OK,)


@call
def cuDeviceGet(ordinal):
    assert ordinal < machine.GPUS
    return OK, ordinal


@call
def cuDeviceGetName(length, device):
    return OK, f"Stand-in {device}\0".encode().ljust(length, b"\xff")


@call
def cuDeviceGetAttribute(attribute, device):
    return OK, {75: 8, 76: 7, 16: 8}[attribute]


@call
def cuDevicePrimaryCtxRetain(device):
    return OK, f"primary {device}"


@call
def cuCtxPushCurrent(context):
    assert machine.started_in == os.getpid(), "CUDA was used after a fork"
    machine.contexts().append(context)
    return (OK,)


@call
def cuCtxPopCurrent():
    return OK, machine.contexts().pop()


@call
def cuPointerGetAttribute(attribute, address):
    return OK, machine.frames[address]
