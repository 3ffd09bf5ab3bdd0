//! The plain values of a pickle, stored in about the size of the file.
//!
//! A dict keeps only the [`Key`]s that a snapshot is read by. Containers refer to their members by
//! index, so a shared value is stored once and nothing recurses.

use crate::trace::{ReadError, ReadErrorKind};

/// The keys that are kept.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Key {
    Action,
    Addr,
    Address,
    AllocatorSettings,
    Blocks,
    Device,
    DeviceFree,
    DeviceTraces,
    Filename,
    Frames,
    History,
    Line,
    Name,
    RealSize,
    RequestedSize,
    SegmentPoolId,
    Segments,
    Size,
    State,
    Stream,
    TotalSize,
    UserMetadata,
}

const KEYS: [(Key, &str); 22] = [
    (Key::Action, "action"),
    (Key::Addr, "addr"),
    (Key::Address, "address"),
    (Key::AllocatorSettings, "allocator_settings"),
    (Key::Blocks, "blocks"),
    (Key::Device, "device"),
    (Key::DeviceFree, "device_free"),
    (Key::DeviceTraces, "device_traces"),
    (Key::Filename, "filename"),
    (Key::Frames, "frames"),
    (Key::History, "history"),
    (Key::Line, "line"),
    (Key::Name, "name"),
    (Key::RealSize, "real_size"),
    (Key::RequestedSize, "requested_size"),
    (Key::SegmentPoolId, "segment_pool_id"),
    (Key::Segments, "segments"),
    (Key::Size, "size"),
    (Key::State, "state"),
    (Key::Stream, "stream"),
    (Key::TotalSize, "total_size"),
    (Key::UserMetadata, "user_metadata"),
];

impl Key {
    pub(super) fn name(self) -> &'static str {
        KEYS[self as usize].1
    }

    fn bit(self) -> u32 {
        1 << self as u32
    }
}

/// The index of a node.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Id(u32);

impl Id {
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

/// A number below 2^63, or else the top bit and an [`Id`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Value(u64);

impl Value {
    const NODE: u64 = 1 << 63;
    /// `None`, a boolean or a float.
    pub(super) const OTHER: Self = Self(Self::NODE);

    fn id(self) -> Option<Id> {
        (self.0 >= Self::NODE).then_some(Id(self.0 as u32))
    }
}

impl From<Id> for Value {
    fn from(id: Id) -> Self {
        Self(Self::NODE | u64::from(id.0))
    }
}

#[derive(Clone, Copy)]
enum Node {
    Other,
    Number {
        high: u32,
        low: u32,
    },
    Text {
        start: u32,
        len: u32,
        key: Option<Key>,
    },
    /// It has a field for each bit of `keys`, in the order of the bits.
    Dict {
        start: u32,
        keys: u32,
    },
    /// A list or a tuple that was filled at once.
    List {
        start: u32,
        len: u32,
    },
    /// A list that was filled in batches.
    LongList(u32),
}

static_assertions::assert_eq_size!(Node, [u32; 3]);

pub(super) struct Values {
    nodes: Vec<Node>,
    fields: Vec<Value>,
    items: Vec<Id>,
    long_lists: Vec<Vec<Id>>,
    /// How many items those have.
    long_items: usize,
    text: Vec<u8>,
    /// The one node of each key's text, since some writers repeat it in every dict.
    key_texts: [Option<Id>; KEYS.len()],
}

fn narrow(index: usize) -> Result<u32, ReadError> {
    let too_many = |_| ReadError::new(ReadErrorKind::TooLarge, "the pickle has over 2^32 values");
    u32::try_from(index).map_err(too_many)
}

impl Values {
    pub(super) fn new() -> Self {
        Self {
            nodes: vec![Node::Other],
            fields: Vec::new(),
            items: Vec::new(),
            long_lists: Vec::new(),
            long_items: 0,
            text: Vec::new(),
            key_texts: [None; KEYS.len()],
        }
    }

    /// Every [`Id::index`] is below this.
    pub(super) fn count(&self) -> usize {
        self.nodes.len()
    }

    /// The memory that they take.
    pub(super) fn bytes(&self) -> usize {
        let lists = (self.items.len() + self.long_items) * size_of::<Id>();
        let containers = lists + size_of_val(&*self.long_lists) + size_of_val(&*self.fields);
        size_of_val(&*self.nodes) + containers + self.text.len()
    }

    fn add(&mut self, node: Node) -> Result<Id, ReadError> {
        let id = Id(narrow(self.nodes.len())?);
        self.nodes.push(node);
        Ok(id)
    }

    fn add_number(&mut self, number: u64) -> Result<Id, ReadError> {
        self.add(Node::Number { high: (number >> 32) as u32, low: number as u32 })
    }

    /// The value's node, which a small number does not have until now.
    pub(super) fn id_of(&mut self, value: Value) -> Result<Id, ReadError> {
        value.id().map_or_else(|| self.add_number(value.0), Ok)
    }

    pub(super) fn new_number(&mut self, number: u64) -> Result<Value, ReadError> {
        if number < Value::NODE { Ok(Value(number)) } else { Ok(self.add_number(number)?.into()) }
    }

    pub(super) fn new_text(&mut self, text: &[u8]) -> Result<Value, ReadError> {
        let key = KEYS.iter().find(|(_, name)| name.as_bytes() == text).map(|&(key, _)| key);
        if let Some(known) = key.and_then(|key| self.key_texts[key as usize]) {
            return Ok(known.into());
        }
        let (start, len) = (narrow(self.text.len())?, narrow(text.len())?);
        self.text.extend_from_slice(text);
        let id = self.add(Node::Text { start, len, key })?;
        if let Some(key) = key {
            self.key_texts[key as usize] = Some(id);
        }
        Ok(id.into())
    }

    pub(super) fn new_dict(&mut self) -> Result<Value, ReadError> {
        Ok(self.add(Node::Dict { start: 0, keys: 0 })?.into())
    }

    pub(super) fn new_list(&mut self) -> Result<Value, ReadError> {
        Ok(self.add(Node::List { start: 0, len: 0 })?.into())
    }

    fn node(&self, value: Value) -> Option<Node> {
        value.id().map(|id| self.nodes[id.index()])
    }

    /// Sets keys and values, which alternate in `pairs`. Returns false if `dict` is no dict.
    pub(super) fn insert(&mut self, dict: Value, pairs: &[Value]) -> Result<bool, ReadError> {
        let (Some(id), Some(Node::Dict { start, mut keys })) = (dict.id(), self.node(dict)) else {
            return Ok(false);
        };
        let mut by_key = [Value::OTHER; KEYS.len()];
        let old = start as usize..start as usize + keys.count_ones() as usize;
        for (bit, &value) in bits(keys).zip(&self.fields[old.clone()]) {
            by_key[bit] = value;
        }
        if old.end == self.fields.len() {
            self.fields.truncate(old.start);
        }
        for pair in pairs.chunks_exact(2) {
            if let Some(Node::Text { key: Some(key), .. }) = self.node(pair[0]) {
                keys |= key.bit();
                by_key[key as usize] = pair[1];
            }
        }
        self.nodes[id.index()] = Node::Dict { start: narrow(self.fields.len())?, keys };
        self.fields.extend(bits(keys).map(|bit| by_key[bit]));
        Ok(true)
    }

    /// Returns false if `list` is no list.
    pub(super) fn append(&mut self, list: Value, items: &[Value]) -> Result<bool, ReadError> {
        let Some(id) = list.id() else { return Ok(false) };
        let first_new = self.items.len();
        for &item in items {
            let item = self.id_of(item)?;
            self.items.push(item);
        }
        match self.nodes[id.index()] {
            Node::List { len: 0, .. } => {
                let (start, len) = (narrow(first_new)?, narrow(items.len())?);
                self.nodes[id.index()] = Node::List { start, len };
            }
            Node::List { start, len } => {
                let mut all = self.items[start as usize..][..len as usize].to_vec();
                all.extend(self.items.drain(first_new..));
                self.nodes[id.index()] = Node::LongList(narrow(self.long_lists.len())?);
                self.long_items += all.len();
                self.long_lists.push(all);
            }
            Node::LongList(index) => {
                self.long_items += items.len();
                self.long_lists[index as usize].extend(self.items.drain(first_new..));
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// A negative number reads as its two's complement, since PyTorch casts addresses to `int64_t`.
    pub(super) fn number(&self, value: Value) -> Option<u64> {
        match self.node(value) {
            None => Some(value.0),
            Some(Node::Number { high, low }) => Some(u64::from(high) << 32 | u64::from(low)),
            Some(_) => None,
        }
    }

    pub(super) fn text(&self, value: Value) -> Option<&[u8]> {
        match self.node(value)? {
            Node::Text { start, len, .. } => Some(&self.text[start as usize..][..len as usize]),
            _ => None,
        }
    }

    pub(super) fn list(&self, value: Value) -> Option<&[Id]> {
        match self.node(value)? {
            Node::List { start, len } => Some(&self.items[start as usize..][..len as usize]),
            Node::LongList(index) => Some(&self.long_lists[index as usize]),
            _ => None,
        }
    }

    /// `None` also if `dict` is no dict.
    pub(super) fn get(&self, dict: impl Into<Value>, key: Key) -> Option<Value> {
        match self.node(dict.into())? {
            Node::Dict { start, keys } if keys & key.bit() != 0 => {
                let before = (keys & (key.bit() - 1)).count_ones();
                Some(self.fields[start as usize + before as usize])
            }
            _ => None,
        }
    }
}

/// The positions of the set bits, lowest first.
fn bits(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lowest
    })
}
