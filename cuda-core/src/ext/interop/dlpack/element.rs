use std::fmt;

use bytemuck::Pod;

use crate::base::{Error, Result};

/// The family of a [`DataType`], by DLPack's number for it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct TypeCode(pub u8);

impl TypeCode {
    /// Signed integers.
    pub const INT: Self = Self(0);
    /// Unsigned integers.
    pub const UINT: Self = Self(1);
    /// IEEE floating point.
    pub const FLOAT: Self = Self(2);
    /// Brain floating point.
    pub const BFLOAT: Self = Self(4);
    /// Pairs of floats, whose bits count both parts.
    pub const COMPLEX: Self = Self(5);
    /// Truth values, a byte each.
    pub const BOOL: Self = Self(6);
}

/// The type of a tensor's elements. It prints as Python names it, such as `float32`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct DataType {
    /// The family.
    pub code: TypeCode,
    /// The size of one lane.
    pub bits: u8,
    /// How many values an element holds: 1, except for vector types.
    pub lanes: u16,
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bits = self.bits;
        match self.code {
            TypeCode::INT => write!(f, "int{bits}"),
            TypeCode::UINT => write!(f, "uint{bits}"),
            TypeCode::FLOAT => write!(f, "float{bits}"),
            TypeCode::BFLOAT => write!(f, "bfloat{bits}"),
            TypeCode::COMPLEX => write!(f, "complex{bits}"),
            TypeCode::BOOL => f.write_str("bool"),
            TypeCode(code) => write!(f, "type {code} of {bits} bits"),
        }?;
        if self.lanes == 1 { Ok(()) } else { write!(f, "x{}", self.lanes) }
    }
}

/// An element with a DLPack type. Implement it on a `Pod` newtype for bool, complex or 8-bit floats.
pub trait Element: Pod + Send + Sync {
    /// What other libraries call it. Its size is that of `Self`.
    const DATA_TYPE: DataType;
}

/// The trait is safe to implement, so its claim is checked.
pub(super) fn data_type_of<T: Element>() -> Result<DataType> {
    let claimed = T::DATA_TYPE;
    let bytes = size_of::<T>();
    if bytes > 0 && usize::from(claimed.bits) * usize::from(claimed.lanes) == bytes * 8 {
        return Ok(claimed);
    }
    let name = std::any::type_name::<T>();
    Err(Error::invalid(format!("{name} has {bytes} bytes, so it cannot stand for {claimed}")))
}

macro_rules! elements {
    ($code:ident: $($element:ty),*) => {$(
        impl Element for $element {
            const DATA_TYPE: DataType =
                DataType { code: TypeCode::$code, bits: 8 * size_of::<Self>() as u8, lanes: 1 };
        }
    )*};
}

elements!(INT: i8, i16, i32, i64);
elements!(UINT: u8, u16, u32, u64);
elements!(FLOAT: f32, f64);
#[cfg(feature = "half")]
elements!(FLOAT: half::f16);
#[cfg(feature = "half")]
elements!(BFLOAT: half::bf16);
