//! Spans for the slow paths, behind the `tracing` feature.

/// A span that lasts as long as its result. A subscriber is the user's code, so the result is made
/// and dropped with no lock held.
macro_rules! slow_path {
    ($name:literal $(, $field:ident = $value:expr)*) => {{
        #[cfg(feature = "tracing")]
        let span = tracing::debug_span!(target: "ferrule", $name $(, $field = $value)*).entered();
        #[cfg(not(feature = "tracing"))]
        let span = {
            $(_ = &$value;)*
            std::marker::PhantomData::<()>
        };
        span
    }};
}
pub(crate) use slow_path;
