//! The calling thread's Python frames.
//!
//! PyTorch allocates without the interpreter's lock, and under a lock of its own, so taking the
//! former could deadlock. The thread's own frames cannot change while it is in here, so they are read
//! where they lie, with functions that change nothing.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use libloading::os::unix::Library;

const MOST_FRAMES: usize = 256;
const LIBRARY_FOLDERS: [&str; 4] =
    ["/site-packages/", "/dist-packages/", "/lib/python3", "<frozen "];
/// Offsets in any object, and in a type.
const TYPE: usize = 8;
const BASIC_SIZE: usize = 32;
const MEMBERS: usize = 240;

type Object = *const c_void;

/// Offsets in a thread's state and in its frames, which change with each version.
struct Layout {
    /// What leads from the thread's state to its innermost frame.
    path: &'static [usize],
    code: usize,
    previous: usize,
    /// Before 3.11 a frame gives its line itself.
    instruction: Option<usize>,
}

impl Layout {
    fn of(version: &str) -> Option<Self> {
        let instruction = Some(56);
        if version.contains("free-threading") {
            return None;
        }
        Some(match version.strip_prefix("3.")?.split('.').next()? {
            "10" => Self { path: &[24], code: 32, previous: 24, instruction: None },
            "11" => Self { path: &[56, 8], code: 32, previous: 48, instruction },
            "12" => Self { path: &[56, 0], code: 0, previous: 8, instruction },
            "13" | "14" => Self { path: &[72], code: 0, previous: 8, instruction },
            _ => return None,
        })
    }
}

#[repr(C)]
struct Member {
    name: *const c_char,
    kind: c_int,
    offset: usize,
    flags: c_int,
    doc: *const c_char,
}

struct Interpreter {
    layout: Layout,
    code_type: usize,
    file: usize,
    name: usize,
    this_thread: unsafe extern "C" fn() -> Object,
    line_of_frame: unsafe extern "C" fn(Object) -> c_int,
    line_of_offset: unsafe extern "C" fn(Object, c_int) -> c_int,
    length: unsafe extern "C" fn(Object) -> isize,
    character: unsafe extern "C" fn(Object, isize) -> u32,
}

/// # Safety
/// If the program has that symbol, it is a `T`.
unsafe fn symbol<T: Copy>(name: &str) -> Option<T> {
    // SAFETY: the caller vouches for the type.
    unsafe { Library::this().get::<T>(name).ok().map(|found| *found) }
}

/// # Safety
/// The object has a pointer at that offset.
unsafe fn field(object: Object, offset: usize) -> Object {
    // SAFETY: the caller vouches for it.
    unsafe { object.byte_add(offset).cast::<Object>().read() }
}

impl Interpreter {
    fn find() -> Option<Self> {
        // SAFETY: these are Python's signatures, and its types list their members so.
        unsafe {
            let version = symbol::<unsafe extern "C" fn() -> *const c_char>("Py_GetVersion")?();
            let layout = Layout::of(CStr::from_ptr(version).to_str().ok()?)?;
            let code_type = symbol::<Object>("PyCode_Type")?;
            let offset_of = |name: &CStr| {
                let first = field(code_type, MEMBERS).cast::<Member>();
                let mut members =
                    (0..).map(|at| &*first.add(at)).take_while(|it| !it.name.is_null());
                members.find(|member| CStr::from_ptr(member.name) == name).map(|it| it.offset)
            };
            Some(Self {
                layout,
                code_type: code_type as usize,
                file: offset_of(c"co_filename")?,
                name: offset_of(c"co_name")?,
                this_thread: symbol("PyGILState_GetThisThreadState")?,
                line_of_frame: symbol("PyFrame_GetLineNumber")?,
                line_of_offset: symbol("PyCode_Addr2Line")?,
                length: symbol("PyUnicode_GetLength")?,
                character: symbol("PyUnicode_ReadChar")?,
            })
        }
    }

    /// # Safety
    /// The code object has a string at that offset.
    unsafe fn text(&self, code: Object, offset: usize) -> String {
        // SAFETY: the caller vouches for the string, and each index is within it.
        unsafe {
            let text = field(code, offset);
            let character = |at| char::from_u32((self.character)(text, at)).unwrap_or('?');
            (0..(self.length)(text)).map(character).collect()
        }
    }

    fn describe(&self) -> Option<String> {
        let Layout { path, code, previous, instruction } = self.layout;
        let present = |object: Object| (!object.is_null()).then_some(object);
        // SAFETY: the layout is this version's, and the thread's frames keep their code alive.
        unsafe {
            let thread = present((self.this_thread)())?;
            let first = path.iter().try_fold(thread, |at, &offset| present(field(at, offset)));
            let frames = std::iter::successors(first, |&frame| present(field(frame, previous)));
            let mut frames = frames.take(MOST_FRAMES).filter_map(|frame| {
                // From 3.14 the low bits are flags, and from 3.13 it may be something else.
                let code = present(field(frame, code).map_addr(|address| address & !7))?;
                (field(code, TYPE) as usize == self.code_type).then_some((frame, code))
            });
            let spell = |(frame, code): (Object, Object)| {
                let line = match instruction {
                    None => (self.line_of_frame)(frame),
                    Some(offset) => {
                        let start = code as usize + field(self.code_type as _, BASIC_SIZE) as usize;
                        (self.line_of_offset)(
                            code,
                            (field(frame, offset) as usize).wrapping_sub(start) as _,
                        )
                    }
                };
                format!("{} at {}:{line}", self.text(code, self.name), self.text(code, self.file))
            };
            let is_own = |&(_, code): &(Object, Object)| {
                let file = self.text(code, self.file);
                file != "<shim>" && !LIBRARY_FOLDERS.iter().any(|folder| file.contains(folder))
            };
            let inner = frames.next()?;
            Some(match (!is_own(&inner)).then(|| frames.find(is_own)).flatten() {
                Some(own) => format!("{} from {}", self.text(inner.1, self.name), spell(own)),
                None => spell(inner),
            })
        }
    }
}

/// The innermost function, and the program's own line. `None` if this thread is not running Python.
pub(super) fn call_site() -> Option<String> {
    static FOUND: OnceLock<Option<Interpreter>> = OnceLock::new();
    FOUND.get_or_init(Interpreter::find).as_ref()?.describe()
}

/// Whether the program is Python, and is destroying its objects on its way out.
pub(crate) fn is_finalizing() -> bool {
    type Ask = unsafe extern "C" fn() -> c_int;
    // SAFETY: either name is of that function, which any thread may call.
    unsafe {
        let ask = symbol::<Ask>("Py_IsFinalizing").or_else(|| symbol::<Ask>("_Py_IsFinalizing"));
        ask.is_some_and(|ask| ask() != 0)
    }
}
