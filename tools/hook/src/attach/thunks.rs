//! Functions of any signature that lead to [`dispatch`], and from there to the driver.

use std::arch::naked_asm;
use std::ffi::c_void;
use std::mem::{transmute, transmute_copy};

use cuda_core::driver::sys::CUresult;

use crate::calls::dispatch;

/// The driver exports about a thousand functions, and `cuGetProcAddress` has as many again.
pub(crate) const COUNT: usize = 4096;
const STRIDE: usize = 16;
/// More than any function of the driver takes.
const WORDS: usize = 18;
const REGISTERS: usize = if cfg!(target_arch = "x86_64") { 6 } else { 8 };

/// The arguments of one call, as `save_arguments` leaves them.
#[repr(C)]
pub(crate) struct Arguments {
    registers: [usize; REGISTERS],
    floats: [f64; 2],
    stack: *const usize,
}

impl Arguments {
    /// Past the last argument, it is whatever the caller has on its stack.
    #[inline(always)]
    fn word(&self, position: usize) -> usize {
        match position.checked_sub(REGISTERS) {
            None => self.registers[position],
            // SAFETY: the caller's frame, and those above it, are longer than any list of arguments.
            Some(index) => unsafe { self.stack.add(index).read_volatile() },
        }
    }

    /// Where the caller's frames begin.
    pub(crate) fn stack(&self) -> usize {
        self.stack as usize
    }

    /// # Safety
    /// The argument at that position is an integer or a pointer of type `T`, as are those before it.
    pub(crate) unsafe fn get<T: Copy>(&self, position: usize) -> T {
        const { assert!(size_of::<T>() <= size_of::<usize>()) };
        // SAFETY: a narrow argument is the low part of its word, which comes first.
        unsafe { transmute_copy(&self.word(position)) }
    }

    /// The 64-byte handle of `cuIpcOpenMemHandle`, its one argument that no register holds.
    ///
    /// # Safety
    /// The call is to that function.
    pub(crate) unsafe fn ipc_handle(&self) -> [u64; 8] {
        let place = if cfg!(target_arch = "x86_64") { self.stack() } else { self.word(1) };
        // SAFETY: x86-64 passes it on the stack, and AArch64 by its address.
        unsafe { (place as *const [u64; 8]).read_unaligned() }
    }

    /// `change` may replace the word at one position.
    ///
    /// # Safety
    /// `function` is the driver's, and takes these arguments.
    #[inline(always)]
    pub(crate) unsafe fn pass_to(
        &self,
        function: usize,
        change: Option<(usize, usize)>,
    ) -> CUresult {
        type W = usize;
        #[rustfmt::skip]
        type Function = unsafe extern "C" fn(W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, f64, f64) -> CUresult;
        let [a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r]: [W; WORDS] =
            std::array::from_fn(|position| match change {
                Some((changed, word)) if changed == position => word,
                _ => self.word(position),
            });
        let [x, y] = self.floats;
        // SAFETY: each argument is where it was, and C lets a function ignore those beyond its own.
        unsafe {
            let function = transmute::<*const c_void, Function>(function as _);
            function(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, x, y)
        }
    }
}

pub(crate) fn address(index: usize) -> usize {
    table as *const c_void as usize + index * STRIDE
}

/// `within` is an address inside the thunk that was called.
extern "C" fn arrive(within: usize, arguments: &Arguments) -> CUresult {
    dispatch((within - address(0)) / STRIDE, arguments)
}

#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
extern "C" fn table() {
    // The jump is spelled out, so that it has the same length in each.
    naked_asm!(
        ".rept {count}",
        "endbr64",
        "lea r11, [rip]",
        ".byte 0xe9",
        ".long 2f - . - 4",
        ".endr",
        "2: jmp {save}",
        count = const COUNT,
        save = sym save_arguments,
    )
}

#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
extern "C" fn save_arguments() {
    naked_asm!(
        ".cfi_startproc",
        "sub rsp, 72",
        ".cfi_adjust_cfa_offset 72",
        "mov [rsp], rdi",
        "mov [rsp + 8], rsi",
        "mov [rsp + 16], rdx",
        "mov [rsp + 24], rcx",
        "mov [rsp + 32], r8",
        "mov [rsp + 40], r9",
        "movq [rsp + 48], xmm0",
        "movq [rsp + 56], xmm1",
        "lea rax, [rsp + 80]",
        "mov [rsp + 64], rax",
        "mov rdi, r11",
        "mov rsi, rsp",
        "call {arrive}",
        "add rsp, 72",
        ".cfi_adjust_cfa_offset -72",
        "ret",
        ".cfi_endproc",
        arrive = sym arrive,
    )
}

#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
extern "C" fn table() {
    naked_asm!(
        ".rept {count}",
        "bti c",
        "adr x9, .",
        "b {save}",
        "nop",
        ".endr",
        count = const COUNT,
        save = sym save_arguments,
    )
}

#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
extern "C" fn save_arguments() {
    naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, #-112]!",
        ".cfi_def_cfa_offset 112",
        ".cfi_offset x29, -112",
        ".cfi_offset x30, -104",
        "mov x29, sp",
        "stp x0, x1, [sp, #16]",
        "stp x2, x3, [sp, #32]",
        "stp x4, x5, [sp, #48]",
        "stp x6, x7, [sp, #64]",
        "stp d0, d1, [sp, #80]",
        "add x0, sp, #112",
        "str x0, [sp, #96]",
        "mov x0, x9",
        "add x1, sp, #16",
        "bl {arrive}",
        "ldp x29, x30, [sp], #112",
        ".cfi_def_cfa_offset 0",
        "ret",
        ".cfi_endproc",
        arrive = sym arrive,
    )
}
