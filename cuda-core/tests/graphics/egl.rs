//! An OpenGL context with no display: the simulator's, or else one from EGL.

use std::ffi::{CStr, c_char, c_void};

use cuda_sys::CUarray_format;
use cuda_test_utils::Rig;
use cuda_test_utils::sim::Machine;

const EGL_PLATFORM_DEVICE: u32 = 0x313F;
const EGL_OPENGL_API: u32 = 0x30A2;
const GL_DYNAMIC_DRAW: u32 = 0x88E8;
const GL_TEXTURE_2D: u32 = 0x0DE1;
const GL_R32UI: u32 = 0x8236;
const GL_RED_INTEGER: u32 = 0x8D94;
const GL_UNSIGNED_INT: u32 = 0x1405;

type Pointer = *mut c_void;
const NULL: Pointer = std::ptr::null_mut();

/// Its objects hold `u32`.
pub(crate) enum Gl {
    Simulated(Machine),
    Real(Egl),
}

pub(crate) struct Egl {
    find: unsafe extern "C" fn(*const c_char) -> Pointer,
    display: Pointer,
    context: Pointer,
}

/// Calls a function of EGL or OpenGL, whose parameters have the types of the arguments.
macro_rules! gl {
    ($egl:expr, $name:literal($($argument:expr),*) $(-> $result:ty)?) => {{
        let function: unsafe extern "C" fn($(gl!(@any $argument)),*) $(-> $result)? = $egl.function($name);
        function($($argument),*)
    }};
    (@any $argument:expr) => { _ };
}

impl Egl {
    /// # Safety
    /// `F` is the type of a pointer to that function.
    unsafe fn function<F>(&self, name: &CStr) -> F {
        // SAFETY: the name ends in a NUL, and the caller vouches for the type.
        unsafe {
            let function = (self.find)(name.as_ptr());
            assert!(!function.is_null(), "{name:?} is missing");
            std::mem::transmute_copy(&function)
        }
    }

    fn open() -> Option<Self> {
        // SAFETY: the library is never unloaded, and each call has its declared types.
        unsafe {
            let library = Box::leak(Box::new(libloading::Library::new("libEGL.so.1").ok()?));
            let find = *library.get("eglGetProcAddress").ok()?;
            let mut egl = Self { find, display: NULL, context: NULL };
            let mut device = NULL;
            gl!(egl, c"eglQueryDevicesEXT"(1, &mut device, &mut 0) -> u32);
            let platform = EGL_PLATFORM_DEVICE;
            egl.display = gl!(egl, c"eglGetPlatformDisplayEXT"(platform, device, NULL) -> Pointer);
            gl!(egl, c"eglInitialize"(egl.display, NULL, NULL) -> u32);
            gl!(egl, c"eglBindAPI"(EGL_OPENGL_API) -> u32);
            egl.context = gl!(egl, c"eglCreateContext"(egl.display, NULL, NULL, NULL) -> Pointer);
            (!egl.context.is_null()).then_some(egl)
        }
    }
}

impl Gl {
    /// A context that is current on this thread. A real one lasts as long as the process.
    pub(crate) fn of(rig: &Rig) -> Option<Self> {
        let gl = match rig.machine() {
            Some(machine) => Self::Simulated(machine.clone()),
            None => {
                // OpenGL keeps descriptors of the same device file.
                rig.allow_leaks();
                Self::Real(Egl::open()?)
            }
        };
        gl.set_current(true);
        Some(gl)
    }

    pub(crate) fn set_current(&self, is_current: bool) {
        match self {
            Self::Simulated(machine) => machine.set_gl_current(is_current),
            // SAFETY: the call has its declared types.
            Self::Real(egl) => unsafe {
                let context = if is_current { egl.context } else { NULL };
                gl!(egl, c"eglMakeCurrent"(egl.display, NULL, NULL, context) -> u32);
            },
        }
    }

    pub(crate) fn buffer(&self, len: usize) -> u32 {
        match self {
            Self::Simulated(machine) => machine.gl_buffer(4 * len),
            // SAFETY: each call has its declared types.
            Self::Real(egl) => unsafe {
                let mut name = 0u32;
                gl!(egl, c"glCreateBuffers"(1, &mut name));
                gl!(egl, c"glNamedBufferData"(name, 4 * len, NULL, GL_DYNAMIC_DRAW));
                name
            },
        }
    }

    pub(crate) fn texture(&self, shape: [usize; 2]) -> u32 {
        match self {
            Self::Simulated(machine) => {
                machine.gl_texture(shape, CUarray_format::CU_AD_FORMAT_UNSIGNED_INT32, 1)
            }
            // SAFETY: each call has its declared types.
            Self::Real(egl) => unsafe {
                let mut name = 0u32;
                let [height, width] = shape.map(|len| len as i32);
                gl!(egl, c"glCreateTextures"(GL_TEXTURE_2D, 1, &mut name));
                gl!(egl, c"glTextureStorage2D"(name, 1, GL_R32UI, width, height));
                name
            },
        }
    }

    pub(crate) fn read_buffer(&self, name: u32, len: usize) -> Vec<u32> {
        // SAFETY: the call has its declared types, and writes `len` words.
        self.read(name, len, |egl, words| unsafe {
            gl!(egl, c"glGetNamedBufferSubData"(name, 0usize, 4 * len, words));
        })
    }

    pub(crate) fn read_texture(&self, name: u32, len: usize) -> Vec<u32> {
        // SAFETY: the call has its declared types, and writes at most `len` words.
        self.read(name, len, |egl, words| unsafe {
            let bytes = 4 * len as i32;
            gl!(egl, c"glGetTextureImage"(name, 0, GL_RED_INTEGER, GL_UNSIGNED_INT, bytes, words));
        })
    }

    fn read(&self, name: u32, len: usize, real: impl FnOnce(&Egl, *mut u32)) -> Vec<u32> {
        let mut words = vec![0; len];
        match self {
            Self::Simulated(machine) => {
                words = bytemuck::pod_collect_to_vec(&machine.gl_contents(name))
            }
            Self::Real(egl) => real(egl, words.as_mut_ptr()),
        }
        words
    }
}

impl Drop for Gl {
    fn drop(&mut self) {
        self.set_current(false);
    }
}
