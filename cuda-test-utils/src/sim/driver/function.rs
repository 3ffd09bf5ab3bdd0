//! A kernel's attributes, parameters and occupancy.

use std::ffi::CString;

use CUfunction_attribute as A;

use super::attributes::*;
use super::prelude::*;
use crate::sim::abi;
use crate::sim::call::{Inside, inside};
use crate::sim::image::Entry;

const WARP: u32 = 32;

pub(crate) struct Function {
    pub(crate) module: usize,
    pub(super) context: usize,
    pub(super) entry: Entry,
    pub(super) max_dynamic_shared: u32,
    pub(super) allows_large_clusters: bool,
    name: CString,
    target: u32,
    carveout: i32,
}

impl Function {
    pub(super) fn new(module: usize, context: usize, entry: Entry, target: u32) -> Self {
        Self {
            module,
            context,
            max_dynamic_shared: SHARED_PER_BLOCK.saturating_sub(entry.static_shared),
            allows_large_clusters: false,
            name: CString::new(&*entry.name).unwrap_or_default(),
            target,
            carveout: -1,
            entry,
        }
    }

    pub(super) fn max_threads(&self) -> u32 {
        self.entry.max_threads.unwrap_or(u32::MAX).min(MAX_THREADS_PER_BLOCK)
    }

    /// How many blocks one multiprocessor holds. Registers are never the limit.
    pub(super) fn resident_blocks(&self, threads: u32, dynamic_shared: usize) -> u32 {
        if threads > self.max_threads() || dynamic_shared > self.max_dynamic_shared as usize {
            return 0;
        }
        let fixed = self.entry.static_shared.saturating_add(SHARED_RESERVED_PER_BLOCK);
        let by_memory = SHARED_PER_MULTIPROCESSOR / fixed.saturating_add(dynamic_shared as u32);
        let by_threads = MAX_THREADS_PER_MULTIPROCESSOR / threads.max(1).next_multiple_of(WARP);
        by_memory.min(by_threads).min(MAX_BLOCKS_PER_MULTIPROCESSOR)
    }
}

impl Call<'_> {
    pub(super) fn function(&mut self, handle: usize) -> Res<&mut Function> {
        let context = self.functions.get(&handle).map(|function| function.context);
        let context = context.ok_or_else(|| self.stale("function", handle))?;
        self.context_status(context)?;
        self.functions.get_mut(&handle).ok_or(INVALID_HANDLE)
    }
}

pub(super) fn attribute(c: &mut Call<'_>, out: Ptr<i32>, attribute: A, handle: usize) -> Res {
    let function = c.function(handle)?;
    let cluster = function.entry.cluster.unwrap_or_default();
    let value = match attribute {
        A::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK => function.max_threads(),
        A::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES => function.entry.static_shared,
        A::CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES => function.entry.stack,
        A::CU_FUNC_ATTRIBUTE_NUM_REGS => 16,
        A::CU_FUNC_ATTRIBUTE_PTX_VERSION => function.target,
        A::CU_FUNC_ATTRIBUTE_BINARY_VERSION => 90,
        A::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES => function.max_dynamic_shared,
        A::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT => function.carveout as u32,
        A::CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET => {
            (function.entry.needs_cluster || function.entry.cluster.is_some()).into()
        }
        A::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH => cluster[0],
        A::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT => cluster[1],
        A::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH => cluster[2],
        A::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED => {
            function.allows_large_clusters.into()
        }
        A::CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES
        | A::CU_FUNC_ATTRIBUTE_CACHE_MODE_CA
        | A::CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE => 0,
        _ => return Err(INVALID_VALUE),
    };
    out.put(value as i32)
}

pub(super) fn set_attribute(c: &mut Call<'_>, handle: usize, attribute: A, value: i32) -> Res {
    let function = c.function(handle)?;
    match attribute {
        A::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES => {
            let most = SHARED_PER_BLOCK_OPT_IN.saturating_sub(function.entry.static_shared);
            require((0..=most as i32).contains(&value), INVALID_VALUE)?;
            function.max_dynamic_shared = value as u32;
        }
        A::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT => {
            require((-1..=100).contains(&value), INVALID_VALUE)?;
            function.carveout = value;
        }
        A::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED => {
            function.allows_large_clusters = value != 0;
        }
        A::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH
        | A::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT
        | A::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH
        | A::CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE => {
            return Err(c.unmodelled("setting this attribute"));
        }
        _ => return Err(INVALID_VALUE),
    }
    Ok(())
}

pub(super) fn set_cache_config(c: &mut Call<'_>, handle: usize, cache: CUfunc_cache) -> Res {
    c.function(handle)?;
    require(cache.0 <= 3, INVALID_VALUE)
}

pub(super) fn name(c: &mut Call<'_>, out: Ptr<*const c_char>, handle: usize) -> Res {
    out.put(c.function(handle)?.name.as_ptr())
}

pub(super) fn module(c: &mut Call<'_>, out: Ptr<CUmodule>, handle: usize) -> Res {
    out.put_handle(c.function(handle)?.module)
}

pub(super) fn load(c: &mut Call<'_>, handle: usize) -> Res {
    c.function(handle).map(drop)
}

pub(super) fn param_count(c: &mut Call<'_>, handle: usize, out: Ptr<usize>) -> Res {
    out.put(c.function(handle)?.entry.params.len())
}

pub(super) fn param_info(
    c: &mut Call<'_>,
    handle: usize,
    index: usize,
    offset: Ptr<usize>,
    size: Ptr<usize>,
) -> Res {
    let param = *c.function(handle)?.entry.params.get(index).ok_or(INVALID_VALUE)?;
    size.offer(param.1);
    offset.put(param.0)
}

pub(super) fn active_blocks(
    c: &mut Call<'_>,
    out: Ptr<i32>,
    handle: usize,
    threads: i32,
    dynamic_shared: usize,
) -> Res {
    require(threads > 0, INVALID_VALUE)?;
    out.put(c.function(handle)?.resident_blocks(threads as u32, dynamic_shared) as i32)
}

pub(super) fn best_block_size(
    c: &mut Call<'_>,
    grid_out: Ptr<i32>,
    block_out: Ptr<i32>,
    handle: usize,
    shared_for: abi::Function<unsafe extern "system" fn(i32) -> usize>,
    dynamic_shared: usize,
    limit: i32,
) -> Res {
    let function = c.function(handle)?;
    let limit = u32::try_from(limit).map_err(|_| INVALID_VALUE)?;
    let most = if limit == 0 { function.max_threads() } else { limit.min(function.max_threads()) };
    let sizes = (1..=most.div_ceil(WARP)).map(|warps| (warps * WARP).min(most));
    let choices = sizes.map(|threads| {
        // SAFETY: the caller passed the function for this use.
        let ask = |ask: unsafe extern "system" fn(i32) -> usize| unsafe { ask(threads as i32) };
        let shared = inside(Inside::Kernel, || shared_for.0.map_or(dynamic_shared, ask));
        (function.resident_blocks(threads, shared), threads)
    });
    let best = choices.filter(|it| it.0 > 0).max_by_key(|(blocks, threads)| blocks * threads);
    let (blocks, threads) = best.unwrap_or_default();
    grid_out.put((blocks * MULTIPROCESSORS) as i32)?;
    block_out.put(threads as i32)
}

pub(super) fn available_shared(
    c: &mut Call<'_>,
    out: Ptr<usize>,
    handle: usize,
    blocks: i32,
    threads: i32,
) -> Res {
    let function = c.function(handle)?;
    let fits =
        threads > 0 && blocks > 0 && function.resident_blocks(threads as u32, 0) >= blocks as u32;
    require(fits, INVALID_VALUE)?;
    // As the driver does, this leaves out what is reserved for each block.
    let share = SHARED_PER_MULTIPROCESSOR / blocks as u32;
    out.put((share - function.entry.static_shared).min(function.max_dynamic_shared) as usize)
}
