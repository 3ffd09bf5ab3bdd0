//! The loaded objects of this process, as the dynamic loader sees them.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::{io, slice};

use libc::{Elf64_Phdr, Elf64_Sym};

const DT_PLTRELSZ: i64 = 2;
const DT_HASH: i64 = 4;
const DT_STRTAB: i64 = 5;
const DT_SYMTAB: i64 = 6;
const DT_RELA: i64 = 7;
const DT_RELASZ: i64 = 8;
const DT_SONAME: i64 = 14;
const DT_JMPREL: i64 = 23;
const DT_GNU_HASH: i64 = 0x6fff_fef5;
const STT_FUNC: u8 = 2;

#[repr(C)]
struct Dynamic {
    tag: i64,
    value: usize,
}

#[repr(C)]
struct Relocation {
    offset: usize,
    info: u64,
    addend: i64,
}

/// A loaded program or library.
#[derive(Clone, Copy)]
pub(super) struct Object<'a> {
    base: usize,
    segments: &'a [Elf64_Phdr],
}

/// A function that an object exports.
pub(super) struct Export<'a> {
    pub(super) name: &'a str,
    pub(super) address: usize,
    /// Where the symbol table has that address, less the object's base.
    entry: usize,
}

/// Visits them in the order that they were loaded. None is unloaded meanwhile.
pub(super) fn for_each_object(mut visit: impl FnMut(Object<'_>)) {
    type Visit<'a> = &'a mut dyn FnMut(Object<'_>);
    unsafe extern "C" fn step(info: *mut libc::dl_phdr_info, _: usize, to: *mut c_void) -> c_int {
        // SAFETY: the loader describes a loaded object, and `to` is the visitor below.
        unsafe {
            let segments = slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            (*to.cast::<Visit<'_>>())(Object { base: (*info).dlpi_addr as usize, segments });
        }
        0
    }
    let mut visit: Visit<'_> = &mut visit;
    // SAFETY: the visitor outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(step), (&raw mut visit).cast()) };
}

impl<'a> Object<'a> {
    fn range_of(&self, segment: &Elf64_Phdr) -> Range<usize> {
        let start = self.base.wrapping_add(segment.p_vaddr as usize);
        start..start + segment.p_memsz as usize
    }

    fn segment_at(&self, kind: u32, address: usize) -> Option<&'a Elf64_Phdr> {
        self.segments.iter().find(|it| it.p_type == kind && self.range_of(it).contains(&address))
    }

    pub(super) fn contains(&self, address: usize) -> bool {
        self.segment_at(libc::PT_LOAD, address).is_some()
    }

    fn value(&self, tag: i64) -> Option<usize> {
        let segment = self.segments.iter().find(|it| it.p_type == libc::PT_DYNAMIC)?;
        let range = self.range_of(segment);
        let count = range.len() / size_of::<Dynamic>();
        // SAFETY: the segment is loaded, and is an array of these.
        let entries = unsafe { slice::from_raw_parts(range.start as *const Dynamic, count) };
        entries.iter().take_while(|it| it.tag != 0).find(|it| it.tag == tag).map(|it| it.value)
    }

    /// The loader adds the base to these, unless the segment is read-only.
    fn table<T>(&self, tag: i64) -> Option<*const T> {
        let value = self.value(tag)?;
        Some(if self.contains(value) { value } else { self.base.wrapping_add(value) } as *const T)
    }

    fn text(&self, offset: usize) -> Option<&'a str> {
        // SAFETY: the object's own tables gave the offset of this C string.
        unsafe { CStr::from_ptr(self.table::<c_char>(DT_STRTAB)?.add(offset)) }.to_str().ok()
    }

    pub(super) fn soname(&self) -> Option<&'a str> {
        self.text(self.value(DT_SONAME)?)
    }

    /// Only the hash tables tell it.
    fn symbol_count(&self) -> Option<usize> {
        // SAFETY: the tables are loaded, and are read as their formats say.
        unsafe {
            if let Some(table) = self.table::<u32>(DT_HASH) {
                return Some(table.add(1).read() as usize);
            }
            let table = self.table::<u32>(DT_GNU_HASH)?;
            let [buckets, first, filters] = [0, 1, 2].map(|at| table.add(at).read() as usize);
            let buckets = slice::from_raw_parts(table.add(4 + 2 * filters), buckets);
            let chains = buckets.as_ptr_range().end;
            let mut last = (*buckets.iter().max()? as usize).checked_sub(first)?;
            while chains.add(last).read() & 1 == 0 {
                last += 1;
            }
            Some(first + last + 1)
        }
    }

    pub(super) fn exports(&self) -> Vec<Export<'a>> {
        let Some(table) = self.table::<Elf64_Sym>(DT_SYMTAB) else { return Vec::new() };
        let export = |index| {
            // SAFETY: the index is within the table.
            let (symbol, entry) =
                unsafe { (*table.add(index), &raw const (*table.add(index)).st_value) };
            let is_function = symbol.st_shndx != 0 && symbol.st_info & 0xf == STT_FUNC;
            let name = self.text(symbol.st_name as usize).filter(|_| is_function)?;
            let address = self.base.wrapping_add(symbol.st_value as usize);
            Some(Export { name, address, entry: entry as usize })
        };
        (0..self.symbol_count().unwrap_or(0)).filter_map(export).collect()
    }

    /// Has each later lookup of the export give `address`.
    ///
    /// # Safety
    /// The function there can take the export's place.
    pub(super) unsafe fn redirect(&self, export: &Export<'_>, address: usize) -> io::Result<()> {
        // SAFETY: the entry is a word of the symbol table, and the caller vouches for its value.
        unsafe { self.write(export.entry, address.wrapping_sub(self.base)) }
    }

    /// Offers each address that the loader has bound here, with its name, for replacement.
    ///
    /// # Safety
    /// Each replacement can take the place of what was bound.
    pub(super) unsafe fn rebind(
        &self,
        replacement: impl Fn(&str, usize) -> Option<usize>,
    ) -> io::Result<()> {
        let Some(symbols) = self.table::<Elf64_Sym>(DT_SYMTAB) else { return Ok(()) };
        for (table, size) in [(DT_RELA, DT_RELASZ), (DT_JMPREL, DT_PLTRELSZ)] {
            let Some((table, bytes)) = self.table::<Relocation>(table).zip(self.value(size)) else {
                continue;
            };
            // SAFETY: the table is loaded, and names symbols and words of this object.
            unsafe {
                for relocation in slice::from_raw_parts(table, bytes / size_of::<Relocation>()) {
                    let symbol = &*symbols.add((relocation.info >> 32) as usize);
                    let word = self.base.wrapping_add(relocation.offset);
                    if symbol.st_name != 0
                        && symbol.st_shndx == 0
                        && let Some(name) = self.text(symbol.st_name as usize)
                        && let Some(new) =
                            replacement(name, (word as *const usize).read_unaligned())
                    {
                        self.write(word, new)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Writes a word even if it is read-only. The file does not change, since its mapping is private.
    unsafe fn write(&self, word: usize, value: usize) -> io::Result<()> {
        let segment = self.segment_at(libc::PT_LOAD, word).ok_or(io::ErrorKind::InvalidData)?;
        let page = rustix::param::page_size();
        let start = word / page * page;
        // The loader protects only the whole pages of that segment.
        let is_sealed = self
            .segment_at(libc::PT_GNU_RELRO, word)
            .is_some_and(|sealed| start + page <= self.range_of(sealed).end);
        let is_writable = segment.p_flags & libc::PF_W != 0 && !is_sealed;
        let usual =
            libc::PROT_READ | if segment.p_flags & libc::PF_X != 0 { libc::PROT_EXEC } else { 0 };
        let protect = |protection| {
            // SAFETY: the page is mapped, and loses no access that it had.
            let failed =
                !is_writable && unsafe { libc::mprotect(start as _, page, protection) } != 0;
            if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
        };
        protect(usual | libc::PROT_WRITE)?;
        // SAFETY: the word is writable now, and the caller vouches for the value.
        unsafe { (word as *mut usize).write_unaligned(value) };
        protect(usual)
    }
}
