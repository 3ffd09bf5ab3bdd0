//! What each of the driver's functions needs of the GPU.

use crate::gate::Class;

/// The starts of their names.
const QUERIES: &[&str] = &[
    "cuCheckpoint",
    "cuCtxGet",
    "cuCtxPopCurrent",
    "cuCtxPushCurrent",
    "cuCtxSetCurrent",
    "cuCtxSynchronize",
    "cuDeviceCanAccessPeer",
    "cuDeviceComputeCapability",
    "cuDeviceGet",
    "cuDevicePrimaryCtxGetState",
    "cuDeviceTotalMem",
    "cuDriverGetVersion",
    "cuEventElapsedTime",
    "cuEventQuery",
    "cuEventSynchronize",
    "cuGetError",
    "cuGetExportTable",
    "cuGetProcAddress",
    "cuInit",
    "cuLogs",
    "cuMemGetAllocationGranularity",
    "cuMemGetDefaultMemPool",
    "cuMemGetMemPool",
    "cuMemPoolGet",
    "cuModuleGetLoadingMode",
    "cuProfiler",
    "cuStreamGet",
    "cuStreamIsCapturing",
    "cuStreamQuery",
    "cuStreamSynchronize",
    "cuThreadExchangeStreamCaptureMode",
];

const UPKEEP: &[&str] = &[
    "cuCtxDetach",
    "cuDeviceGraphMemTrim",
    "cuDevicePrimaryCtxRelease",
    "cuDevicePrimaryCtxReset",
    "cuEventCreate",
    "cuEventRecord",
    "cuIpcCloseMemHandle",
    "cuMemAddressFree",
    "cuMemFree",
    "cuMemGetInfo",
    "cuMemHostUnregister",
    "cuMemPoolSetAttribute",
    "cuMemPoolTrimTo",
    "cuMemRelease",
    "cuMemUnmap",
    "cuStreamEndCapture",
    "cuStreamWaitEvent",
    "cuUserObjectRelease",
];

/// Whatever is not known to be harmless, as a newer driver's functions are not, is work.
pub(super) fn of(name: &str) -> Class {
    let is_among = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
    if name.starts_with("nvml") {
        Class::Monitor
    } else if is_among(QUERIES) {
        Class::Query
    } else if is_among(UPKEEP) || name.contains("Destroy") || name.ends_with("Unload") {
        Class::Upkeep
    } else {
        Class::Work
    }
}
