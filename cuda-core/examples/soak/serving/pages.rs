//! A cache whose pages are committed and given back under a graph that holds all of them.

use std::ops::Range;

use cuda_core::{Graph, Grid, LaunchNode, Result, VirtualBuffer};

use super::tenant::Tenant;
use super::{LEN, step, when_awake};

const PAGES: usize = 4;

pub(super) struct Paged {
    words: VirtualBuffer<u32>,
    /// Raises the seed of every page by one.
    graph: Graph,
    /// Each page's launch, which is enabled while the page is committed.
    launches: Vec<LaunchNode>,
    /// `None` for a page that is not committed.
    seeds: [Option<u32>; PAGES],
}

/// The words of a page that are used.
fn head(words: &VirtualBuffer<u32>, page: usize) -> Range<usize> {
    let start = page * words.chunk_size() / size_of::<u32>();
    start..start + LEN
}

impl Tenant<'_> {
    fn new_paged(&mut self) -> Result<Option<Paged>> {
        let (engine, stream) = (self.engine, self.stream()?);
        engine.unless_full(|| {
            let addresses = PAGES * engine.pages.chunk_size() / size_of::<u32>();
            let builder = VirtualBuffer::builder(&stream).reserve_elements(addresses);
            let mut words = builder.page_pool(&engine.pages).build()?;
            words.grow_uncommitted(head(&words, PAGES).start)?;
            let (mut graph, launches) = Graph::builder(&engine.device).capture_with(|it| {
                let launch = |page| {
                    let arguments = (words.slice_mut(head(&words, page))?, step(1), LEN as u64);
                    // SAFETY: the kernel stays within `LEN` words, and runs only while they are committed.
                    unsafe {
                        it.launch_node(&engine.kernels.add_constant, Grid::for_len(LEN), arguments)
                    }
                };
                (0..PAGES).map(launch).collect::<Result<Vec<_>>>()
            })?;
            for &launch in &launches {
                graph.set_enabled(launch, false)?;
            }
            Ok(Paged { words, graph, launches, seeds: [None; PAGES] })
        })
    }

    pub(super) fn turn_a_page(&mut self) -> Result<()> {
        let Some(mut paged) = self.paged.take() else {
            return self.new_paged().map(|paged| self.paged = paged);
        };
        let (Paged { words, graph, launches, seeds }, engine) = (&mut paged, self.engine);
        let (page, writer, stream) = (self.random.usize(..PAGES), self.stream()?, self.stream()?);
        let (used, end) = (head(words, page), head(words, page + 1).start);
        if let Some(seed) = seeds[page].take() {
            self.check(words.slice(used.clone())?, seed)?;
            when_awake(|| words.decommit(used.start..end))?;
        } else if engine.unless_full(|| words.commit(used.clone()))?.is_some() {
            let seed = *seeds[page].insert(self.random.u32(..));
            let mut used = words.slice_mut(used)?;
            when_awake(|| engine.kernels.fill_pattern(&writer, &mut used, seed))?;
        }
        graph.set_enabled(launches[page], seeds[page].is_some())?;
        when_awake(|| graph.replay(&stream))?;
        seeds.iter_mut().flatten().for_each(|seed| *seed = seed.wrapping_add(1));
        self.paged = Some(paged);
        if self.random.u8(..16) == 0 { self.check_pages() } else { Ok(()) }
    }

    /// Checks the committed pages, and drops the cache.
    pub(super) fn check_pages(&mut self) -> Result<()> {
        let Some(paged) = self.paged.take() else { return Ok(()) };
        for (page, seed) in paged.seeds.into_iter().enumerate() {
            let used = paged.words.slice(head(&paged.words, page))?;
            seed.map_or(Ok(()), |seed| self.check(used, seed))?;
        }
        self.discard(paged)
    }
}
