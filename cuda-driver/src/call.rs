/// Makes one call through a [`Driver`](crate::Driver) and maps its outcome. Needs an `unsafe` block.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),* $(,)?)) => {{
        let driver: &$crate::Driver = $driver;
        let symbol = &cuda_sys::symbols::$name;
        match driver.admit(symbol) {
            Ok(()) => driver.outcome(symbol, driver.api().$name($($argument),*)),
            Err(refusal) => Err(refusal),
        }
    }};
}

/// Like `call!`, with a [`Context`](crate::Context) current.
macro_rules! call_in {
    ($context:expr, $name:ident($($argument:expr),* $(,)?)) => {{
        let context: &$crate::Context = $context;
        context.scope(|| call!(context.driver(), $name($($argument),*)))
    }};
}

/// Like `call!`, for a call that takes the given [`Stream`](crate::Stream).
macro_rules! call_on {
    ($stream:expr, $name:ident($($argument:expr),* $(,)?)) => {{
        let stream: &$crate::Stream = $stream;
        stream.scope(|| call!(stream.context().driver(), $name($($argument),*)))
    }};
}

/// Like `call!`, for a query: `NOT_READY` is `Ok(false)`, and costs no error.
macro_rules! query {
    ($driver:expr, $name:ident($($argument:expr),* $(,)?)) => {{
        let driver: &$crate::Driver = $driver;
        let symbol = &cuda_sys::symbols::$name;
        driver.admit(symbol).and_then(|()| match driver.api().$name($($argument),*) {
            Ok(cuda_sys::CUresult::CUDA_ERROR_NOT_READY) => Ok(false),
            outcome => driver.outcome(symbol, outcome).map(|()| true),
        })
    }};
}
