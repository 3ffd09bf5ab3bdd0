use std::any::{TypeId, type_name};

use bytemuck::Pod;

use super::{Dtype, TensorInfo};
use crate::base::{Error, Result};
#[cfg(feature = "dlpack")]
use crate::ext::interop::dlpack::{DataType, Layout, ManagedTensor, TypeCode};
use crate::memory::Frozen;
#[cfg(feature = "dlpack")]
use crate::runtime::Stream;

/// A loaded tensor, packed in row-major order. Clones share its memory.
#[derive(Debug, Clone)]
pub struct Tensor {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Frozen<u8>,
}

static_assertions::assert_impl_all!(Tensor: Send, Sync);

impl Tensor {
    /// The tensor that starts `start` bytes into `memory`.
    pub(super) fn at(memory: &Frozen<u8>, start: usize, info: &TensorInfo) -> Result<Self> {
        let bytes = memory.slice(start..start + info.bytes)?;
        Ok(Self { name: info.name.clone(), dtype: info.dtype, shape: info.shape.clone(), bytes })
    }

    /// The type of its elements.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Its dimensions. A scalar has none.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its memory, which is aligned to 256 bytes. Use this for a type that Rust lacks.
    pub fn bytes(&self) -> &Frozen<u8> {
        &self.bytes
    }

    /// Its elements. `F16` and `BF16` are those of `half`, with the feature of that name.
    ///
    /// # Errors
    /// `T` is not its type. The message names the tensor.
    pub fn elements<T: Pod>(&self) -> Result<Frozen<T>> {
        if rust_type(self.dtype) == Some(TypeId::of::<T>()) {
            return self.bytes.cast();
        }
        let Self { name, dtype, .. } = self;
        Err(Error::invalid(format!(
            "the tensor {name:?} holds {dtype:?}, not {}",
            type_name::<T>()
        )))
    }
}

#[cfg(feature = "dlpack")]
impl Tensor {
    /// Like [`Frozen::export_dlpack`], with its own shape and type.
    ///
    /// # Errors
    /// Also [`ErrorKind::NotSupported`](crate::ErrorKind::NotSupported) for a type smaller than a byte.
    pub fn export_dlpack(&self, consumer: &Stream) -> Result<ManagedTensor> {
        let Self { name, dtype, .. } = self;
        let code = dlpack_code(*dtype).ok_or_else(|| {
            let problem =
                format!("the tensor {name:?} holds {dtype:?}; export its `bytes` instead");
            Error::of(crate::base::ErrorKind::NotSupported, problem)
        })?;
        let data_type = DataType { code, bits: dtype.bitsize() as u8, lanes: 1 };
        self.bytes.export_as(data_type, &Layout::packed(&self.shape)?, consumer)
    }
}

#[cfg(feature = "dlpack")]
fn dlpack_code(dtype: Dtype) -> Option<TypeCode> {
    Some(match dtype {
        Dtype::BOOL => TypeCode::BOOL,
        Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => TypeCode::UINT,
        Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => TypeCode::INT,
        Dtype::F16 | Dtype::F32 | Dtype::F64 => TypeCode::FLOAT,
        Dtype::BF16 => TypeCode::BFLOAT,
        Dtype::C64 => TypeCode::COMPLEX,
        // DLPack 1.1 numbers these. The first is its `Float8_e4m3fn`.
        Dtype::F8_E4M3 => TypeCode(10),
        Dtype::F8_E4M3FNUZ => TypeCode(11),
        Dtype::F8_E5M2 => TypeCode(12),
        Dtype::F8_E5M2FNUZ => TypeCode(13),
        Dtype::F8_E8M0 => TypeCode(14),
        _ => return None,
    })
}

fn rust_type(dtype: Dtype) -> Option<TypeId> {
    Some(match dtype {
        Dtype::U8 | Dtype::BOOL => TypeId::of::<u8>(),
        Dtype::I8 => TypeId::of::<i8>(),
        Dtype::U16 => TypeId::of::<u16>(),
        Dtype::I16 => TypeId::of::<i16>(),
        Dtype::U32 => TypeId::of::<u32>(),
        Dtype::I32 => TypeId::of::<i32>(),
        Dtype::U64 => TypeId::of::<u64>(),
        Dtype::I64 => TypeId::of::<i64>(),
        #[cfg(feature = "half")]
        Dtype::F16 => TypeId::of::<half::f16>(),
        #[cfg(feature = "half")]
        Dtype::BF16 => TypeId::of::<half::bf16>(),
        Dtype::F32 => TypeId::of::<f32>(),
        Dtype::F64 => TypeId::of::<f64>(),
        _ => return None,
    })
}
