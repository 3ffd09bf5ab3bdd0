//! Changing what one node of a graph does.

use std::ffi::c_void;

use cuda_sys::{CUDA_KERNEL_NODE_PARAMS, CUDA_MEMCPY3D, CUDA_MEMSET_NODE_PARAMS, CUmemorytype};

use crate::{DevicePtr, FillWord, Function, Graph, GraphExec, GraphNode, LaunchConfig, Result};

/// What a kernel, copy or fill node does.
#[derive(Debug)]
#[non_exhaustive]
pub enum NodeParams<'a> {
    /// As [`Stream::launch`](crate::Stream::launch).
    Kernel {
        /// The kernel.
        function: &'a Function,
        /// Only its extents and shared memory are used.
        config: &'a LaunchConfig,
        /// A pointer to each argument.
        arguments: &'a mut [*mut c_void],
    },
    /// As [`Stream::copy`](crate::Stream::copy).
    Copy {
        /// The first byte to read.
        from: DevicePtr,
        /// The first byte to write.
        to: DevicePtr,
        /// How many, which is not zero.
        bytes: usize,
    },
    /// As [`Stream::fill`](crate::Stream::fill).
    Fill {
        /// The first word, which is aligned.
        to: DevicePtr,
        /// Its value.
        word: FillWord,
        /// How many, which is not zero.
        count: usize,
    },
}

enum RawParams {
    Kernel(CUDA_KERNEL_NODE_PARAMS),
    Copy(CUDA_MEMCPY3D),
    Fill(CUDA_MEMSET_NODE_PARAMS),
}

impl NodeParams<'_> {
    fn into_raw(self) -> RawParams {
        match self {
            Self::Kernel { function, config, arguments } => {
                RawParams::Kernel(CUDA_KERNEL_NODE_PARAMS {
                    func: function.as_raw(),
                    gridDimX: config.grid.x,
                    gridDimY: config.grid.y,
                    gridDimZ: config.grid.z,
                    blockDimX: config.block.x,
                    blockDimY: config.block.y,
                    blockDimZ: config.block.z,
                    sharedMemBytes: config.shared_memory,
                    kernelParams: arguments.as_mut_ptr(),
                    ..Default::default()
                })
            }
            Self::Copy { from, to, bytes } => RawParams::Copy(CUDA_MEMCPY3D {
                srcMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
                srcDevice: from.as_raw(),
                dstMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
                dstDevice: to.as_raw(),
                WidthInBytes: bytes,
                Height: 1,
                Depth: 1,
                ..Default::default()
            }),
            Self::Fill { to, word, count } => RawParams::Fill(CUDA_MEMSET_NODE_PARAMS {
                dst: to.as_raw(),
                pitch: 0,
                value: word.value(),
                elementSize: word.width() as u32,
                width: count,
                height: 1,
            }),
        }
    }
}

impl Graph {
    /// Changes a node of that kind. What has been instantiated from the graph stays as it was.
    ///
    /// # Safety
    /// The node is this graph's, or of one inside it. What `params` name outlives every use of the
    /// graph, and suits the stream's method of the same name at each launch.
    pub unsafe fn set_params(&mut self, node: GraphNode, params: NodeParams<'_>) -> Result<()> {
        let context = self.context();
        let node = node.as_raw();
        // SAFETY: the driver copies the parameters, and the caller vouches for the rest.
        unsafe {
            match params.into_raw() {
                RawParams::Kernel(raw) => {
                    call_in!(context, cuGraphKernelNodeSetParams_v2(node, &raw))
                }
                RawParams::Copy(raw) => call_in!(context, cuGraphMemcpyNodeSetParams(node, &raw)),
                RawParams::Fill(raw) => call_in!(context, cuGraphMemsetNodeSetParams(node, &raw)),
            }
        }
    }
}

impl GraphExec {
    /// Changes a node of that kind, for later launches. Memory must be of the same kind and device as
    /// what it replaces, and the driver may refuse a fill of another size.
    ///
    /// # Safety
    /// The node is of the graph that this was instantiated from, which still exists. The rest is as
    /// for [`Graph::set_params`].
    pub unsafe fn set_params(&mut self, node: GraphNode, params: NodeParams<'_>) -> Result<()> {
        let context = self.context();
        let exec = self.as_raw();
        let node = node.as_raw();
        // SAFETY: the driver copies the parameters, and the caller vouches for the rest.
        unsafe {
            match params.into_raw() {
                RawParams::Kernel(raw) => {
                    call_in!(context, cuGraphExecKernelNodeSetParams_v2(exec, node, &raw))
                }
                RawParams::Copy(raw) => call_in!(
                    context,
                    cuGraphExecMemcpyNodeSetParams(exec, node, &raw, context.as_raw())
                ),
                RawParams::Fill(raw) => call_in!(
                    context,
                    cuGraphExecMemsetNodeSetParams(exec, node, &raw, context.as_raw())
                ),
            }
        }
    }

    /// Makes later launches run a kernel, copy or fill node, or pass over it. An update leaves that
    /// as it is.
    ///
    /// # Safety
    /// The node is of the graph that this was instantiated from, which still exists.
    pub unsafe fn set_enabled(&mut self, node: GraphNode, is_enabled: bool) -> Result<()> {
        // SAFETY: the caller vouches for the node.
        unsafe {
            call_in!(
                self.context(),
                cuGraphNodeSetEnabled(self.as_raw(), node.as_raw(), is_enabled.into())
            )
        }
    }
}
