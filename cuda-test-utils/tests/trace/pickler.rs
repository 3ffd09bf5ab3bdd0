//! Makes snapshots that are laid out as PyTorch's are. The command's tests use it too.

use serde_json::{Value, json};

pub(crate) const MIB: u64 = 1 << 20;
const BASE: u64 = 0x7f00_0000_0000;

/// A history's entry, made at `line` of job.py. The offset and the size are in MiB.
pub(crate) fn entry(action: &str, offset: u64, size: u64, line: u64) -> Value {
    let (address, size) = (BASE + offset * MIB, size * MIB);
    json!({ "action": action, "addr": address, "size": size, "stream": 0, "frames": frames(line) })
}

pub(crate) fn oom(size: u64, device_free: u64, line: u64) -> Value {
    let (size, device_free) = (size * MIB, device_free * MIB);
    json!({ "action": "oom", "size": size, "device_free": device_free, "frames": frames(line) })
}

pub(crate) fn frames(line: u64) -> Value {
    json!([{ "filename": "job.py", "line": line, "name": "run" }])
}

/// A segment of device 0. Each block is its size in MiB, and whether it is active.
pub(crate) fn segment(offset: u64, pool: [u64; 2], blocks: &[(u64, bool)]) -> Value {
    let block = |&(size, is_active): &(u64, bool)| {
        let state = if is_active { "active_allocated" } else { "inactive" };
        json!({ "size": size * MIB, "state": state })
    };
    json!({
        "address": BASE + offset * MIB,
        "total_size": blocks.iter().map(|(size, _)| size * MIB).sum::<u64>(),
        "segment_pool_id": pool,
        "blocks": Value::from_iter(blocks.iter().map(block)),
    })
}

pub(crate) fn snapshot(segments: &[Value], histories: &[&[Value]]) -> Vec<u8> {
    let mut pickle = b"\x80\x02".to_vec();
    write(&json!({ "segments": segments, "device_traces": histories }), &mut pickle);
    pickle.push(b'.');
    pickle
}

/// It fills containers one member at a time, as Python's pickler does not.
pub(crate) fn write(value: &Value, pickle: &mut Vec<u8>) {
    match value {
        Value::Number(number) => {
            let number = number.as_i128().unwrap();
            pickle.extend([0x8a, 9]);
            pickle.extend(&number.to_le_bytes()[..9]);
        }
        Value::String(text) => {
            pickle.push(b'X');
            pickle.extend((text.len() as u32).to_le_bytes());
            pickle.extend(text.as_bytes());
        }
        Value::Array(items) => {
            pickle.push(b']');
            for item in items {
                write(item, pickle);
                pickle.push(b'a');
            }
        }
        Value::Object(fields) => {
            pickle.push(b'}');
            for (key, field) in fields {
                write(&json!(key), pickle);
                write(field, pickle);
                pickle.push(b's');
            }
        }
        Value::Null | Value::Bool(_) => pickle.push(b'N'),
    }
}
