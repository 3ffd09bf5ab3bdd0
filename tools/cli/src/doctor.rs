//! `ferrule doctor`.

use std::fmt::Display;
use std::io::{self, Write};

use clap::Args;
use cuda_core::{Device, DeviceAttribute, Driver, GIB, GpuProcess, Result, Version};
use serde_json::{Map, Value, json};

use crate::Status;

/// Each has its key in JSON, and its name for people.
const CAPABILITIES: [(&str, &str, DeviceAttribute); 11] = {
    use DeviceAttribute::*;
    [
        ("virtual_memory", "virtual memory (the arena)", VirtualMemoryManagementSupported),
        ("pools", "memory pools", MemoryPoolsSupported),
        ("pinned_pools", "pinned pools", HostMemoryPoolsSupported),
        ("numa_pools", "pinned pools on a NUMA node", HostNumaMemoryPoolsSupported),
        ("managed_memory", "managed memory", ManagedMemory),
        ("managed_host_slices", "host slices of managed memory", ConcurrentManagedAccess),
        ("host_registration", "registering host memory", HostRegisterSupported),
        (
            "sharing_virtual_memory",
            "sharing virtual memory",
            HandleTypePosixFileDescriptorSupported,
        ),
        ("sharing_pools", "sharing pools", MempoolSupportedHandleTypes),
        ("sharing_events", "sharing events", IpcEventSupported),
        ("gpudirect_rdma", "GPUDirect RDMA", GpuDirectRdmaSupported),
    ]
};

/// Prints the driver, its devices, what they can do, and how much address space is left
#[derive(Args, Debug, Default)]
pub struct Doctor {
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

/// What is known of the driver or of one device, in both forms.
#[derive(Default)]
struct Section {
    text: String,
    fields: Map<String, Value>,
}

impl Doctor {
    /// Examines a driver, or reports why there is none. A driver or a device that fails is a finding.
    pub fn run(&self, driver: Result<Driver>, out: &mut impl Write) -> io::Result<Status> {
        let mut section = Section::new("Driver", json!({ "kind": "driver" }));
        let found = driver.and_then(|driver| Ok((section.describe_driver(&driver)?, driver)));
        let mut status = self.print(section, found.as_ref().err(), out)?;
        let Ok((devices, driver)) = found else { return Ok(status) };
        // One broken device must not hide the others.
        for ordinal in 0..devices {
            let fields = json!({ "kind": "device", "ordinal": ordinal });
            let mut section = Section::new(&format!("\nDevice {ordinal}"), fields);
            let outcome = Device::open_with(&driver, ordinal).and_then(|it| section.describe(&it));
            status = status.max(self.print(section, outcome.as_ref().err(), out)?);
        }
        Ok(if devices == 0 { Status::Findings } else { status })
    }

    fn print(
        &self,
        mut section: Section,
        error: Option<&cuda_core::Error>,
        out: &mut impl Write,
    ) -> io::Result<Status> {
        error.into_iter().for_each(|error| section.plain("error", "error", error));
        match self.json {
            true => writeln!(out, "{}", Value::Object(section.fields))?,
            false => out.write_all(section.text.as_bytes())?,
        }
        Ok(error.map_or(Status::Clean, |_| Status::Findings))
    }
}

impl Section {
    fn new(title: &str, fields: Value) -> Self {
        Self { text: format!("{title}\n"), fields: fields.as_object().cloned().unwrap_or_default() }
    }

    fn row(&mut self, key: &str, value: impl Into<Value>, name: &str, text: impl Display) {
        self.fields.insert(key.to_owned(), value.into());
        self.text += &format!("  {name:<31}{text}\n");
    }

    fn plain(&mut self, key: &str, name: &str, value: impl Display) {
        self.row(key, value.to_string(), name, value);
    }

    /// Returns how many devices there are.
    fn describe_driver(&mut self, driver: &Driver) -> Result<usize> {
        self.plain("version", "CUDA version", driver.version());
        let devices = driver.device_count()?;
        self.row("devices", devices, "devices", devices);
        for (key, name, since) in [
            ("pool_caps", "caps save address space", Version::new(12, 2)),
            ("managed_pools", "managed pools and discard", Version::new(13, 0)),
        ] {
            match driver.version() >= since {
                true => self.row(key, true, name, "yes"),
                false => self.row(key, false, name, format!("no (needs CUDA {since})")),
            }
        }
        Ok(devices)
    }

    fn describe(&mut self, device: &Device) -> Result<()> {
        let memory = device.memory_info()?;
        self.plain("name", "name", device.name()?);
        self.plain("uuid", "UUID", device.uuid()?);
        self.plain("compute_capability", "compute capability", device.compute_capability()?);
        let text = format!("{} free of {}", gib(memory.free), gib(memory.total));
        self.row("memory", json!({ "free": memory.free, "total": memory.total }), "memory", text);
        self.describe_processes(device);
        for (key, name, attribute) in CAPABILITIES {
            let has = device.supports(attribute)?;
            self.row(key, has, name, if has { "yes" } else { "no" });
        }
        let space = device.address_space()?;
        let cost = space.uncapped_pool_cost;
        let text = format!("{} of address space, for good", gib(cost));
        self.row("uncapped_pool_cost", cost, "a default pool would cost", text);
        let text = match space.headroom {
            None => "unknown, without virtual memory".to_owned(),
            Some(left) if left < cost => {
                format!("{}: too little for that, so cap pools", gib(left))
            }
            Some(left) => {
                format!("{} in one range (uncapped pools that fit: {})", gib(left), left / cost)
            }
        };
        self.row("address_space_headroom", space.headroom, "address-space headroom", text);
        Ok(())
    }

    /// A host without NVML is no finding, since CUDA works there.
    fn describe_processes(&mut self, device: &Device) {
        const KEY: &str = "other_processes";
        const NAME: &str = "other processes";
        let processes = match device.context().device().other_processes() {
            Ok(processes) => processes,
            Err(error) => return self.row(KEY, Value::Null, NAME, format!("unknown ({error})")),
        };
        let mut objects = Vec::new();
        let mut lines = processes.len().to_string();
        for GpuProcess { id, name, bytes, may_be_this_one, .. } in processes {
            let held = bytes.map_or_else(|| "an unknown amount".to_owned(), gib);
            let program = name.as_ref().map(|name| format!(" {name:?}")).unwrap_or_default();
            let doubt = if may_be_this_one { " (may be this one)" } else { "" };
            lines += &format!("\n    {held} held by process {id}{program}{doubt}");
            objects.push(json!({
                "id": id, "name": name, "bytes": bytes, "may_be_this_one": may_be_this_one
            }));
        }
        self.row(KEY, objects, NAME, lines);
    }
}

fn gib(bytes: usize) -> String {
    format!("{:.1} GiB", bytes as f64 / GIB as f64)
}
