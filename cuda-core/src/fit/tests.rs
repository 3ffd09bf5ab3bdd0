use super::bins::Bin;
use super::*;
use crate::base::Epoch;

const MIB: u64 = 1 << 20;
const BASE: u64 = 1 << 40;

fn fit_of(size: u64) -> Fit {
    let mut fit = Fit::default();
    fit.add(BASE..BASE + size, Epoch::START, Epoch::START);
    fit
}

fn free(fit: &mut Fit, block: &Placed) {
    fit.free(block.node, Epoch::START, Epoch::START);
}

fn spans(fit: &Fit) -> Vec<Span> {
    fit.gaps(ALIGNMENT).map(|gap| gap.span).collect()
}

#[test]
fn a_larger_size_never_has_an_earlier_bin() {
    let mut fit = fit_of(1 << 39);
    let mut sizes: Vec<u64> = (0..2000).map(|n| (1.009f64.powi(n) as u64) * ALIGNMENT).collect();
    sizes.dedup_by_key(|size| Bin::of(*size));
    sizes.retain(|&size| size < 1 << 32);
    let mut fenced = |size| (fit.allocate(size).unwrap(), fit.allocate(ALIGNMENT).unwrap()).0;
    let blocks: Vec<_> = sizes.iter().map(|&size| fenced(size)).collect();
    for block in &blocks {
        free(&mut fit, block);
    }

    assert_eq!(spans(&fit).iter().map(length).take(sizes.len()).collect::<Vec<_>>(), sizes);
}

#[test]
fn equal_odd_sizes_refill_every_place_they_left() {
    for size in [ALIGNMENT, 33 * ALIGNMENT, 4097 * ALIGNMENT, 12_345 * ALIGNMENT] {
        let mut fit = fit_of(100 * size);
        let blocks: Vec<_> = std::iter::from_fn(|| fit.allocate(size)).collect();
        assert_eq!(blocks.len(), 100);
        for block in blocks.iter().step_by(2) {
            free(&mut fit, block);
        }
        assert_eq!(std::iter::from_fn(|| fit.allocate(size)).count(), 50, "size {size}");
    }
}

#[test]
fn records_follow_the_live_blocks_and_not_the_operations() {
    for live in [1_000, 1_000_000] {
        let mut random = fastrand::Rng::with_seed(live);
        let mut fit = fit_of(1 << 39);
        let mut blocks: Vec<_> = (0..live).map(|_| fit.allocate(ALIGNMENT).unwrap()).collect();
        for _ in 0..100_000 {
            let slot = random.usize(..blocks.len());
            free(&mut fit, &blocks[slot]);
            blocks[slot] = fit.allocate(random.u64(1..64) * ALIGNMENT).unwrap();
        }
        assert!(fit.nodes.count() <= 2 * blocks.len(), "{} for {live}", fit.nodes.count());
    }
}

#[test]
fn only_adjacent_addresses_join_a_range() {
    let mut fit = Fit::default();
    for start in [0, 1, 5] {
        fit.add(BASE + start * MIB..BASE + (start + 1) * MIB, Epoch::START, Epoch::START);
    }
    assert_eq!(spans(&fit), [BASE + 5 * MIB..BASE + 6 * MIB, BASE..BASE + 2 * MIB]);
    assert!(fit.best_gap(3 * MIB).is_none());
}

#[test]
fn slabs_never_join() {
    let mut fit = Fit::default();
    let slabs = [0, 1].map(|index| fit.add_slab(BASE + index * MIB..BASE + (index + 1) * MIB));
    assert!(fit.allocate(2 * MIB).is_none());
    let block = fit.allocate(ALIGNMENT).unwrap();
    assert_eq!(slabs.iter().filter(|&&slab| fit.is_slab_free(slab)).count(), 1);
    free(&mut fit, &block);
    for slab in slabs {
        fit.remove_slab(slab);
    }
    assert_eq!((fit.bytes(), spans(&fit).len()), (0, 0));
}

/// What the model knows of 256 bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum ModelUnit {
    Absent,
    Used,
    FreeAfter(Epoch),
}

fn units(span: &Span) -> std::ops::Range<usize> {
    ((span.start - BASE) / ALIGNMENT) as usize..((span.end - BASE) / ALIGNMENT) as usize
}

#[test]
fn blocks_are_disjoint_coalesce_and_never_forget_their_last_use() {
    const UNITS: u64 = 512;
    for seed in 0..30 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut fit = Fit::default();
        let mut model = [ModelUnit::Absent; UNITS as usize];
        let mut live = Vec::new();
        let mut finished = Epoch::START;
        for _ in 0..1000 {
            let size = random.u64(1..24) * ALIGNMENT;
            let epoch = Epoch(finished.0 + random.u64(..4));
            match random.u8(..12) {
                0 => finished.0 += 1,
                1..4 => {
                    let start = BASE + random.u64(..UNITS - 24) * ALIGNMENT;
                    let added = &mut model[units(&(start..start + size))];
                    if added.iter().all(|&unit| unit == ModelUnit::Absent) {
                        added.fill(ModelUnit::FreeAfter(epoch));
                        fit.add(start..start + size, epoch, finished);
                    }
                }
                4 => {
                    let Some(gap) = random.choice(Vec::from_iter(fit.gaps(size))) else { continue };
                    let skipped = random.u64(..=(length(&gap.span) - size) / ALIGNMENT) * ALIGNMENT;
                    let part = gap.span.start + skipped..gap.span.start + skipped + size;
                    let mut reached = gap.span.start;
                    fit.split_by_use(&gap, finished, |span, until| {
                        assert_eq!(std::mem::replace(&mut reached, span.end), span.start);
                        let is_covered = |unit: &ModelUnit| matches!(*unit, ModelUnit::FreeAfter(it) if it <= until.max(finished));
                        assert!(model[units(&span)].iter().all(is_covered), "seed {seed}");
                    });
                    assert_eq!(reached, gap.span.end);
                    model[units(&part)].fill(ModelUnit::Absent);
                    fit.remove(&gap, part);
                }
                5..8 if !live.is_empty() => {
                    let (node, span) = live.swap_remove(random.usize(..live.len()));
                    model[units(&span)].fill(ModelUnit::FreeAfter(epoch));
                    fit.free(node, epoch, finished);
                }
                _ => {
                    let Some(placed) = fit.best_gap(size).map(|gap| fit.allocate_in(&gap, size))
                    else {
                        assert_eq!(fit.gaps(size).count(), 0, "seed {seed}: a gap was missed");
                        continue;
                    };
                    let span = placed.address..placed.address + size;
                    let covered = placed.busy_until.max(finished);
                    for unit in &mut model[units(&span)] {
                        assert!(
                            matches!(*unit, ModelUnit::FreeAfter(it) if it <= covered),
                            "seed {seed}"
                        );
                        *unit = ModelUnit::Used;
                    }
                    live.push((placed.node, span));
                }
            }
            let is_free = |unit: &ModelUnit| matches!(unit, ModelUnit::FreeAfter(_));
            let runs = model.chunk_by(|a, b| is_free(a) == is_free(b)).filter(|it| is_free(&it[0]));
            let mut gaps = Vec::from_iter(spans(&fit).iter().map(units));
            gaps.sort_by_key(|gap| gap.start);
            assert!(gaps.iter().map(|gap| gap.len()).eq(runs.map(<[_]>::len)), "seed {seed}");
            let present = model.iter().filter(|&&unit| unit != ModelUnit::Absent).count();
            assert_eq!(fit.bytes(), present as u64 * ALIGNMENT, "seed {seed}");
        }
    }
}
