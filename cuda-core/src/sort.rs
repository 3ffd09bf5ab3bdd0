//! One sort for the cold paths. Each use of the standard one adds its own copy to the build.

/// In rising order of `key`. Items with equal keys keep their order.
pub(crate) fn sorted_by<T>(items: Vec<T>, key: impl Fn(&T) -> u64) -> Vec<T> {
    let mut order: Vec<(u64, usize)> = items.iter().map(key).zip(0..).collect();
    order.sort_unstable();
    let mut items: Vec<_> = items.into_iter().map(Some).collect();
    order.into_iter().filter_map(|(_, index)| items[index].take()).collect()
}

/// The key that puts the largest first.
pub(crate) fn falling(bytes: usize) -> u64 {
    u64::MAX - bytes as u64
}
