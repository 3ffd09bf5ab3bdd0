//! Which function serves each symbol. The compiler checks each against the symbol's signature.

use std::ptr;
use std::sync::LazyLock;

use super::prelude::*;
use super::*;
use crate::sim::abi::Signature;
use crate::sim::call::enter;

/// The address of each modelled symbol and of its entry point, sorted.
static ENTRY_POINTS: LazyLock<Vec<(usize, usize)>> = LazyLock::new(|| {
    let mut entries = entry_points();
    entries.sort_unstable();
    entries
});

fn find(symbol: &Symbol) -> Option<usize> {
    let index = ENTRY_POINTS.binary_search_by_key(&ptr::from_ref(symbol).addr(), |entry| entry.0);
    Some(ENTRY_POINTS[index.ok()?].1)
}

pub(crate) fn is_modelled(symbol: &Symbol) -> bool {
    find(symbol).is_some()
}

/// What a driver of `version` exports for `symbol`.
pub(crate) fn resolve(symbol: &Symbol, version: DriverVersion) -> *const c_void {
    /// Only a pointer from `cuGetProcAddress` leads here. The arguments are left where they lie.
    extern "system" fn unmodelled() -> CUresult {
        enter(&mut |call| Err(call.unmodelled("this call")))
    }
    if symbol.since() > version.as_raw() {
        return ptr::null();
    }
    find(symbol).map_or(unmodelled as *const c_void, |address| address as *const c_void)
}

macro_rules! table {
    ($($($name:ident)|+ => $handler:expr,)*) => {
        fn entry_points() -> Vec<(usize, usize)> {
            vec![$($((
                ptr::from_ref(&symbols::$name).addr(),
                <signatures::$name as Signature<_, _>>::entry_point($handler) as usize,
            ),)+)*]
        }
    };
}

table! {
    cuInit => version::init,
    cuDriverGetVersion => version::get,
    cuGetErrorName => version::error_name,
    cuGetErrorString => version::error_string,
    cuGetProcAddress => version::proc_address_v1,
    cuGetProcAddress_v2 => version::proc_address,
    cuLogsRegisterCallback => log::register,
    cuLogsUnregisterCallback => log::unregister,

    cuCheckpointProcessGetState => checkpoint::state,
    cuCheckpointProcessLock => checkpoint::lock,
    cuCheckpointProcessCheckpoint => checkpoint::checkpoint,
    cuCheckpointProcessRestore => checkpoint::restore,
    cuCheckpointProcessUnlock => checkpoint::unlock,

    cuDeviceGetCount => device::count,
    cuDeviceGet => device::get,
    cuDeviceGetName => device::name,
    cuDeviceGetUuid | cuDeviceGetUuid_v2 => device::uuid,
    cuDeviceTotalMem_v2 => device::total_memory,
    cuDeviceGetPCIBusId => device::pci_id,
    cuDeviceGetByPCIBusId => device::by_pci_id,
    cuDeviceCanAccessPeer => peer::can_access,
    cuDeviceGetP2PAttribute => peer::attribute,
    cuDeviceGetAttribute => attributes::get,

    cuDeviceGetDevResource => green::device_resource,
    cuDevSmResourceSplitByCount => green::split,
    cuDevResourceGenerateDesc => green::describe,
    cuGreenCtxCreate => green::create,
    cuGreenCtxDestroy => green::destroy,
    cuGreenCtxGetDevResource => green::resource,
    cuGreenCtxStreamCreate => green::create_stream,
    cuGreenCtxRecordEvent => green::record_event,
    cuCtxFromGreenCtx => green::as_context,

    cuDevicePrimaryCtxRetain => context::retain_primary,
    cuDevicePrimaryCtxRelease_v2 => context::release_primary,
    cuDevicePrimaryCtxReset_v2 => context::reset_primary,
    cuDevicePrimaryCtxGetState => context::primary_state,
    cuDevicePrimaryCtxSetFlags_v2 => context::set_primary_flags,
    cuCtxCreate_v2 => context::create,
    cuCtxCreate_v3 => context::create_v3,
    cuCtxCreate_v4 => context::create_v4,
    cuCtxDestroy_v2 => context::destroy,
    cuCtxPushCurrent_v2 => context::push,
    cuCtxPopCurrent_v2 => context::pop,
    cuCtxSetCurrent => context::set_current,
    cuCtxGetCurrent => context::get_current,
    cuCtxGetDevice => |c: &mut Call<'_>, out: Ptr<i32>| context::device(c, out, 0),
    cuCtxGetDevice_v2 => context::device,
    cuCtxGetId => context::id,
    cuCtxGetApiVersion => context::api_version,
    cuCtxGetFlags => context::flags,
    cuCtxSetFlags => context::set_flags,
    cuCtxGetCacheConfig => context::cache_config,
    cuCtxSetCacheConfig => context::set_cache_config,
    cuCtxGetLimit => context::limit,
    cuCtxSetLimit => context::set_limit,
    cuCtxSynchronize => |c: &mut Call<'_>| context::synchronize(c, 0),
    cuCtxSynchronize_v2 => context::synchronize,
    cuCtxEnablePeerAccess => peer::enable,
    cuCtxDisablePeerAccess => peer::disable,
    cuMemGetInfo_v2 => context::memory_info,

    cuCtxGetStreamPriorityRange => stream::priority_range,
    cuStreamCreate => |c: &mut Call<'_>, out: Ptr<CUstream>, flags: u32| {
        stream::create(c, out, flags, 0)
    },
    cuStreamCreateWithPriority => stream::create,
    cuStreamDestroy_v2 => stream::destroy,
    cuStreamGetPriority => stream::priority,
    cuStreamGetFlags => stream::flags,
    cuStreamGetId => stream::id,
    cuStreamGetDevice => stream::device,
    cuStreamGetCtx => stream::context,
    cuStreamGetCtx_v2 => stream::context_v2,
    cuStreamQuery => stream::query,
    cuStreamSynchronize => stream::synchronize,
    cuLaunchHostFunc => stream::host_function,
    cuStreamAddCallback => stream::callback,
    cuStreamWaitValue32 | cuStreamWaitValue32_v2 => stream::wait_value::<u32>,
    cuStreamWaitValue64 | cuStreamWaitValue64_v2 => stream::wait_value::<u64>,
    cuStreamWriteValue32 | cuStreamWriteValue32_v2 => stream::write_value::<u32>,
    cuStreamWriteValue64 | cuStreamWriteValue64_v2 => stream::write_value::<u64>,

    cuEventCreate => event::create,
    cuEventDestroy_v2 => event::destroy,
    cuEventRecord => |c: &mut Call<'_>, it: usize, on: usize| event::record(c, it, on, 0),
    cuEventRecordWithFlags => event::record,
    cuCtxRecordEvent => event::record_context,
    cuEventQuery => event::query,
    cuEventSynchronize => event::synchronize,
    cuEventElapsedTime => event::elapsed,
    // A function of its own, as `cuGetProcAddress` shows the driver's to be.
    cuEventElapsedTime_v2 => event::elapsed_v2,
    cuStreamWaitEvent => event::stream_wait,

    cuMemAlloc_v2 => linear::alloc,
    cuMemAllocPitch_v2 => linear::alloc_pitch,
    cuMemAllocManaged => linear::alloc_managed,
    cuMemFree_v2 => linear::free,
    cuMemAllocHost_v2 => |c: &mut Call<'_>, out: Ptr<*mut c_void>, len: usize| {
        linear::host_alloc(c, out, len, 0)
    },
    cuMemHostAlloc => linear::host_alloc,
    cuMemFreeHost => linear::host_free,
    cuMemHostRegister_v2 => linear::register,
    cuMemHostUnregister => linear::unregister,
    cuMemHostGetDevicePointer_v2 => linear::host_device_pointer,
    cuMemHostGetFlags => linear::host_flags,

    cuMemAdvise => managed::advise,
    cuMemAdvise_v2 => managed::advise_v2,
    cuMemPrefetchAsync => managed::prefetch,
    cuMemPrefetchAsync_v2 => managed::prefetch_v2,
    cuMemPrefetchBatchAsync => managed::prefetch_batch,
    cuMemDiscardBatchAsync => managed::discard_batch,
    cuMemDiscardAndPrefetchBatchAsync => managed::discard_and_prefetch_batch,
    cuStreamAttachMemAsync => managed::attach,
    cuMemRangeGetAttribute => managed::range_attribute,

    cuPointerGetAttribute => pointer::attribute,
    cuPointerGetAttributes => pointer::attributes,
    cuMemGetAddressRange_v2 => pointer::address_range,

    cuMemPoolCreate => pool::create,
    cuMemPoolDestroy => pool::destroy,
    cuDeviceGetDefaultMemPool => pool::device_default,
    cuDeviceGetMemPool => pool::device_current,
    cuDeviceSetMemPool => pool::set_device_current,
    cuMemGetDefaultMemPool => pool::default,
    cuMemGetMemPool => pool::current,
    cuMemSetMemPool => pool::set_current,
    cuMemAllocAsync => pool::alloc,
    cuMemAllocFromPoolAsync => pool::alloc_from,
    cuMemFreeAsync => pool::free,
    cuMemPoolGetAttribute => pool_options::get,
    cuMemPoolSetAttribute => pool_options::set,
    cuMemPoolTrimTo => pool_options::trim,
    cuMemPoolSetAccess => pool_options::set_access,
    cuMemPoolGetAccess => pool_options::access,

    cuMemGetAllocationGranularity => vmm::granularity,
    cuMemAddressReserve => vmm::reserve,
    cuMemAddressFree => vmm::unreserve,
    cuMemCreate => vmm::create,
    cuMemRelease => vmm::release,
    cuMemRetainAllocationHandle => vmm::retain,
    cuMemGetAllocationPropertiesFromHandle => vmm::properties,
    cuMemMap => vmm::map,
    cuMemUnmap => vmm::unmap,
    cuMemSetAccess => vmm::set_access,
    cuMemGetAccess => vmm::access,

    cuMemcpy => copy::unified,
    cuMemcpyAsync => copy::unified_async,
    cuMemcpyHtoD_v2 => copy::upload,
    cuMemcpyHtoDAsync_v2 => copy::upload_async,
    cuMemcpyDtoH_v2 => copy::download,
    cuMemcpyDtoHAsync_v2 => copy::download_async,
    cuMemcpyDtoD_v2 => copy::within,
    cuMemcpyDtoDAsync_v2 => copy::within_async,
    cuMemcpy2D_v2 | cuMemcpy2DUnaligned_v2 => copy::pitched,
    cuMemcpy2DAsync_v2 => copy::pitched_async,
    cuMemcpyPeer => peer::copy,
    cuMemcpyPeerAsync => peer::copy_async,
    cuMemcpy3DPeerAsync => peer::copy_3d_async,
    cuMemcpyBatchAsync => copy::batch,
    cuMemcpyBatchAsync_v2 => copy::batch_v2,

    cuMemsetD8_v2 => fill::line::<u8>,
    cuMemsetD8Async => fill::line_async::<u8>,
    cuMemsetD2D8_v2 => fill::pitched::<u8>,
    cuMemsetD2D8Async => fill::pitched_async::<u8>,
    cuMemsetD16_v2 => fill::line::<u16>,
    cuMemsetD16Async => fill::line_async::<u16>,
    cuMemsetD2D16_v2 => fill::pitched::<u16>,
    cuMemsetD2D16Async => fill::pitched_async::<u16>,
    cuMemsetD32_v2 => fill::line::<u32>,
    cuMemsetD32Async => fill::line_async::<u32>,
    cuMemsetD2D32_v2 => fill::pitched::<u32>,
    cuMemsetD2D32Async => fill::pitched_async::<u32>,

    cuModuleLoad => module::load_file,
    cuModuleLoadData | cuModuleLoadFatBinary => module::load,
    cuModuleLoadDataEx => module::load_with,
    cuModuleUnload => module::unload,
    cuModuleGetFunction => module::function,
    cuModuleGetFunctionCount => module::function_count,
    cuModuleEnumerateFunctions => module::functions,
    cuModuleGetGlobal_v2 => module::global,
    cuFuncGetAttribute => function::attribute,
    cuFuncSetAttribute => function::set_attribute,
    cuFuncSetCacheConfig => function::set_cache_config,
    cuFuncGetName => function::name,
    cuFuncGetModule => function::module,
    cuFuncLoad => function::load,
    cuFuncGetParamCount => function::param_count,
    cuFuncGetParamInfo => function::param_info,
    cuOccupancyMaxActiveBlocksPerMultiprocessor => function::active_blocks,
    cuOccupancyMaxPotentialBlockSize => function::best_block_size,
    cuOccupancyAvailableDynamicSMemPerBlock => function::available_shared,
    cuOccupancyMaxPotentialClusterSize => launch::max_cluster_size,
    cuOccupancyMaxActiveClusters => launch::active_clusters,
    cuTensorMapEncodeTiled => tensor_map::tiled,
    cuTensorMapEncodeIm2col => tensor_map::im2col,
    cuLaunchKernel => launch::plain,
    cuLaunchCooperativeKernel => launch::cooperative,
    cuLaunchKernelEx => launch::extended,

    cuStreamBeginCapture_v2 => capture::begin,
    cuStreamEndCapture => capture::end,
    cuStreamIsCapturing => capture::status,
    cuStreamGetCaptureInfo => capture::info,
    cuStreamGetCaptureInfo_v2 => capture::info_v2,
    cuThreadExchangeStreamCaptureMode => capture::exchange_mode,
    cuStreamUpdateCaptureDependencies => capture::set_dependencies,
    cuGraphAddChildGraphNode => graph_node::add_child,
    cuGraphAddNode => graph_node::add,
    cuGraphConditionalHandleCreate => graph_node::new_condition,
    cuGraphKernelNodeSetParams_v2 => graph_params::set::<CUDA_KERNEL_NODE_PARAMS>,
    cuGraphMemcpyNodeSetParams => graph_params::set::<CUDA_MEMCPY3D>,
    cuGraphMemsetNodeSetParams => graph_params::set::<CUDA_MEMSET_NODE_PARAMS>,
    cuGraphExecKernelNodeSetParams_v2 => graph_params::set_kernel_in_exec,
    cuGraphExecMemcpyNodeSetParams => graph_params::set_in_exec::<CUDA_MEMCPY3D>,
    cuGraphExecMemsetNodeSetParams => graph_params::set_in_exec::<CUDA_MEMSET_NODE_PARAMS>,
    cuGraphNodeSetEnabled => graph_params::set_enabled,
    cuGraphGetNodes => graph_query::nodes,
    cuGraphNodeGetType => graph_query::kind,
    cuGraphNodeGetDependencies => graph_query::dependencies,
    cuGraphNodeGetDependencies_v2 => graph_query::dependencies_v2,
    cuGraphKernelNodeGetParams_v2 => graph_query::kernel_params,
    cuGraphChildGraphNodeGetGraph => graph_query::child,
    cuGraphNodeFindInClone => graph_query::find_in_clone,
    cuGraphCreate => graph::create,
    cuGraphDestroy => graph::destroy,
    cuGraphDebugDotPrint => graph::print,
    cuGraphInstantiateWithFlags => graph::instantiate,
    cuGraphInstantiateWithParams => graph::instantiate_with,
    cuGraphExecGetFlags => graph::exec_flags,
    cuGraphExecDestroy => graph::destroy_exec,
    cuGraphUpload => graph::upload,
    cuGraphLaunch => graph::launch,
    cuGraphExecUpdate => graph::update_v1,
    cuGraphExecUpdate_v2 => graph::update,
    cuDeviceGraphMemTrim => graph_memory::trim,
    cuDeviceGetGraphMemAttribute => graph_memory::attribute,
    cuDeviceSetGraphMemAttribute => graph_memory::set_attribute,

    cuArray3DCreate_v2 => graphics::array::create,
    cuMipmappedArrayCreate => graphics::array::create_mipmapped,
    cuMipmappedArrayGetLevel => graphics::array::get_level,
    cuArray3DGetDescriptor_v2 => graphics::array::descriptor,
    cuArrayGetMemoryRequirements | cuMipmappedArrayGetMemoryRequirements => graphics::array::requirements,
    cuArrayDestroy | cuMipmappedArrayDestroy => graphics::array::destroy,
    cuMemMapArrayAsync => graphics::array::map,
    cuMemcpy3DAsync_v2 => graphics::array::copy,
    cuTexObjectCreate => graphics::texture::create,
    cuSurfObjectCreate => graphics::texture::create_surface,
    cuTexObjectDestroy | cuSurfObjectDestroy => graphics::texture::destroy,
    cuImportExternalMemory => graphics::external::import_memory,
    cuExternalMemoryGetMappedBuffer => graphics::external::map_memory,
    cuDestroyExternalMemory => graphics::external::destroy_memory,
    cuImportExternalSemaphore => graphics::external::import_semaphore,
    cuDestroyExternalSemaphore => graphics::external::destroy_semaphore,
    cuWaitExternalSemaphoresAsync => graphics::external::wait,
    cuSignalExternalSemaphoresAsync => graphics::external::signal,
    cuGraphicsGLRegisterBuffer => graphics::opengl::register_buffer,
    cuGraphicsGLRegisterImage => graphics::opengl::register_image,
    cuGraphicsUnregisterResource => graphics::opengl::unregister,
    cuGraphicsMapResources => graphics::opengl::map,
    cuGraphicsUnmapResources => graphics::opengl::unmap,
    cuGraphicsResourceGetMappedPointer_v2 => graphics::opengl::mapped_pointer,
    cuGraphicsSubResourceGetMappedArray => graphics::opengl::mapped_array,

    cuMemExportToShareableHandle => share::export_physical,
    cuMemImportFromShareableHandle => share::import_physical,
    cuMemPoolExportToShareableHandle => share::export_pool,
    cuMemPoolImportFromShareableHandle => share::import_pool,
    cuMemPoolExportPointer => share::export_pointer,
    cuMemPoolImportPointer => share::import_pointer,
    cuIpcGetEventHandle => share::export_event,
    cuIpcOpenEventHandle => share::import_event,
    cuIpcGetMemHandle => share::export_linear,
    cuIpcOpenMemHandle_v2 => share::import_linear,
    cuIpcCloseMemHandle => share::close_linear,
}
