//! What each process of a job holds, in a file that they all map.
//!
//! A process owns a row while it has a record lock on it, which the kernel takes away however the
//! process ends. It adds to its row before it sums them all, so two cannot both take the last room.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Mutex, OnceLock};

use cuda_core::Uuid;
use ferrule_control::Folder;
use rustix::mm::{MapFlags, ProtFlags, mmap};

use crate::lock;

const ROWS: usize = 1 << 14;

#[repr(C)]
struct Layout {
    /// No later row has ever been used.
    end: AtomicUsize,
    rows: [Row; ROWS],
}

#[repr(C)]
struct Row {
    /// The job and the device, mixed.
    key: AtomicU64,
    bytes: AtomicUsize,
}

struct Table {
    /// Closing any descriptor of this file would end all the process's locks on it.
    file: File,
    layout: &'static Layout,
    /// A process can always take its own locks again, so they tell it nothing.
    own_rows: Mutex<Vec<usize>>,
}

impl Table {
    fn get(folder: &Folder) -> io::Result<&'static Self> {
        static TABLE: OnceLock<Table> = OnceLock::new();
        if let Some(table) = TABLE.get() {
            return Ok(table);
        }
        let path = folder.path().join("caps-1");
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let (bytes, protection) = (size_of::<Layout>(), ProtFlags::READ | ProtFlags::WRITE);
        file.set_len(bytes as u64)?;
        // SAFETY: the mapping is never removed, and any bytes are valid atomics.
        let layout = unsafe {
            &*mmap(std::ptr::null_mut(), bytes, protection, MapFlags::SHARED, &file, 0)?.cast()
        };
        Ok(TABLE.get_or_init(|| Self { file, layout, own_rows: Mutex::default() }))
    }

    fn set_lock(&self, row: usize, kind: libc::c_int) -> bool {
        // SAFETY: zeros are a valid `flock`, and it outlives the call.
        unsafe {
            let range = libc::flock {
                l_type: kind as _,
                l_start: row as _,
                l_len: 1,
                ..std::mem::zeroed()
            };
            libc::fcntl(self.file.as_raw_fd(), libc::F_SETLK, &range) == 0
        }
    }

    fn rows_of(&self, key: u64) -> impl Iterator<Item = (usize, &Row)> {
        let rows = self.layout.rows.iter().take(self.layout.end.load(SeqCst));
        rows.enumerate().filter(move |(_, row)| row.key.load(SeqCst) == key)
    }
}

/// This process's part of one job's cap, on one device.
pub(super) struct Share {
    table: &'static Table,
    row: &'static Row,
    key: u64,
    cap: usize,
}

impl Share {
    pub(super) fn claim(folder: &Folder, job: u64, device: Uuid, cap: usize) -> io::Result<Self> {
        let table = Table::get(folder)?;
        let mut own_rows = lock(&table.own_rows);
        let free =
            (0..ROWS).find(|at| !own_rows.contains(at) && table.set_lock(*at, libc::F_WRLCK));
        let index = free.ok_or_else(|| io::Error::other("cannot lock a row of the caps' table"))?;
        own_rows.push(index);
        let device = u128::from_le_bytes(device.0);
        let key = job ^ device as u64 ^ ((device >> 64) as u64).rotate_left(29);
        let row = &table.layout.rows[index];
        row.bytes.store(0, SeqCst);
        row.key.store(key, SeqCst);
        table.layout.end.fetch_max(index + 1, SeqCst);
        Ok(Self { table, row, key, cap })
    }

    pub(super) fn cap(&self) -> usize {
        self.cap
    }

    pub(super) fn add(&self, bytes: usize) {
        self.row.bytes.fetch_add(bytes, SeqCst);
    }

    pub(super) fn subtract(&self, bytes: usize) {
        self.row.bytes.fetch_sub(bytes, SeqCst);
    }

    fn total(&self) -> usize {
        let rows = self.table.rows_of(self.key);
        rows.fold(0, |sum: usize, (_, row)| sum.saturating_add(row.bytes.load(SeqCst)))
    }

    fn total_of_the_living(&self) -> usize {
        let own_rows = lock(&self.table.own_rows);
        for (index, row) in self.table.rows_of(self.key) {
            let may_be_stale = row.bytes.load(SeqCst) > 0 && !own_rows.contains(&index);
            if may_be_stale && self.table.set_lock(index, libc::F_WRLCK) {
                row.bytes.store(0, SeqCst);
                self.table.set_lock(index, libc::F_UNLCK);
            }
        }
        self.total()
    }

    pub(super) fn is_within_cap(&self) -> bool {
        self.total() <= self.cap || self.total_of_the_living() <= self.cap
    }

    pub(super) fn room(&self) -> usize {
        self.cap.saturating_sub(self.total_of_the_living())
    }
}
