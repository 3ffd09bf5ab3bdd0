//! Telling a future that a thread blocks on, which lies on its stack, from one of an executor's tasks.
#![allow(unsafe_code)]

use std::ops::Range;

/// It is false where the system does not say.
pub(super) fn is_on_this_stack<T>(value: &T) -> bool {
    thread_local! {
        static STACK: Range<usize> = bounds().unwrap_or_default();
    }
    STACK.try_with(|stack| stack.contains(&std::ptr::from_ref(value).addr())).unwrap_or(false)
}

#[cfg(target_os = "linux")]
fn bounds() -> Option<Range<usize>> {
    let mut attributes = std::mem::MaybeUninit::uninit();
    let (mut start, mut bytes) = (std::ptr::null_mut(), 0);
    // SAFETY: every pointer is writable. The attributes are read and destroyed only once they are set.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) != 0 {
            return None;
        }
        let code = libc::pthread_attr_getstack(attributes.as_ptr(), &mut start, &mut bytes);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
        (code == 0).then(|| start.addr()..start.addr() + bytes)
    }
}

#[cfg(not(target_os = "linux"))]
fn bounds() -> Option<Range<usize>> {
    None
}
