//! A graph as text. The driver writes that only to a file.

use std::ffi::CString;
use std::{fs, io};

use super::Graph;
use crate::base::Result;

impl Graph {
    /// The graph in Graphviz's DOT language. It passes through the system's temporary folder.
    pub fn to_dot(&mut self) -> Result<String> {
        let file = tempfile::NamedTempFile::with_suffix(".dot")?.into_temp_path();
        let path = CString::new(file.as_os_str().as_encoded_bytes()).map_err(io::Error::from)?;
        self.executable.recorded.catch_up(&self.options.device.gpu().enter()?)?;
        self.executable.recorded.graph().write_dot(&path)?;
        Ok(String::from_utf8_lossy(&fs::read(&file)?).into_owned())
    }
}
