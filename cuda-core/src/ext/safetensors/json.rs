//! JSON objects whose names must differ. `serde_json` keeps the last of two without a word.

use std::collections::BTreeMap;
use std::fmt;

use serde::Deserializer;
use serde::de::{Error, MapAccess, Visitor};
use serde_json::value::RawValue;

pub(super) type Members<'a> = BTreeMap<String, &'a RawValue>;

pub(super) fn members(json: &RawValue) -> serde_json::Result<Members<'_>> {
    json.deserialize_map(UniqueNames)
}

struct UniqueNames;

impl<'a> Visitor<'a> for UniqueNames {
    type Value = Members<'a>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        let mut members = Members::new();
        while let Some(name) = object.next_key::<String>()? {
            if members.contains_key(&name) {
                return Err(A::Error::custom(format!("the name {name:?} is given twice")));
            }
            members.insert(name, object.next_value()?);
        }
        Ok(members)
    }
}
