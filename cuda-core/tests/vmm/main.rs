//! Virtual buffers and the page pool.

mod commit;
mod discard;
mod failures;
mod fork;
mod grants;
mod graphs;
mod growth;
mod model;
mod options;
mod ordering;
mod page_pool;
mod pool_sleep;
mod sleep;
mod support;
mod uncommitted;
mod zeroing;
