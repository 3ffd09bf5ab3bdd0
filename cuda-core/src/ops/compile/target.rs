use std::fmt;

use cuda_driver::{ComputeCapability, Version};

use crate::base::{Error, ErrorKind, Result};

/// What to compile to. It prints as NVIDIA's tools name it.
///
/// ```
/// use cuda_core::{ComputeCapability, Target};
///
/// let hopper = ComputeCapability { major: 9, minor: 0 };
/// assert_eq!(Target::ptx(hopper).to_string(), "compute_90");
/// assert_eq!(Target::cubin(hopper).architecture_specific().to_string(), "sm_90a");
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[must_use]
pub struct Target {
    pub(super) format: OutputFormat,
    pub(super) architecture: ComputeCapability,
    variant: Variant,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum OutputFormat {
    Ptx,
    Cubin,
    LtoIr,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Variant {
    Plain,
    ArchitectureSpecific,
    FamilySpecific,
}

impl Target {
    /// PTX, for this architecture and all later ones. The driver must be as new as NVRTC.
    pub fn ptx(architecture: ComputeCapability) -> Self {
        Self { format: OutputFormat::Ptx, architecture, variant: Variant::Plain }
    }

    /// Machine code, which any driver of NVRTC's major version loads.
    pub fn cubin(architecture: ComputeCapability) -> Self {
        Self { format: OutputFormat::Cubin, architecture, variant: Variant::Plain }
    }

    /// Code for a [`Linker`](crate::Linker) to optimise together with other units. It cannot be
    /// loaded until then.
    pub fn lto(architecture: ComputeCapability) -> Self {
        Self { format: OutputFormat::LtoIr, architecture, variant: Variant::Plain }
    }

    /// Allows instructions that only this architecture has, such as Hopper's `wgmma`.
    pub fn architecture_specific(self) -> Self {
        Self { variant: Variant::ArchitectureSpecific, ..self }
    }

    /// Allows instructions that this architecture shares with the later ones of its family, as
    /// `sm_100f` does with `sm_103`. Needs compute capability 10.0 and NVRTC 12.9.
    pub fn family_specific(self) -> Self {
        Self { variant: Variant::FamilySpecific, ..self }
    }

    /// The value of NVRTC's `--gpu-architecture`.
    pub(super) fn for_nvrtc(self) -> Self {
        if self.format == OutputFormat::LtoIr {
            Self { format: OutputFormat::Ptx, ..self }
        } else {
            self
        }
    }

    /// The 90 of `sm_90`.
    pub(super) fn number(self) -> u32 {
        self.architecture.major * 10 + self.architecture.minor
    }

    /// Whether machine code for this target can be part of a link for `output`.
    pub(super) fn links_into(self, output: Self) -> bool {
        self.architecture == output.architecture
            && (self.variant == Variant::Plain || self.variant == output.variant)
    }

    /// NVRTC refuses these too, but does not say why.
    pub(super) fn check_variant(self, compiler: Version) -> Result<()> {
        let (kind, major, version) = match self.variant {
            Variant::Plain => return Ok(()),
            Variant::ArchitectureSpecific => ("architecture", 9, Version::new(12, 0)),
            Variant::FamilySpecific => ("family", 10, Version::new(12, 9)),
        };
        let reason = if self.architecture.major < major {
            format!("start at compute capability {major}.0")
        } else if compiler < version {
            format!("need NVRTC {version}, and this is {compiler}")
        } else {
            return Ok(());
        };
        let message = format!("cannot compile for {self}: {kind}-specific targets {reason}");
        Err(Error::of(ErrorKind::Compile, message))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = match self.format {
            OutputFormat::Ptx => "compute",
            OutputFormat::Cubin => "sm",
            OutputFormat::LtoIr => "lto",
        };
        let ComputeCapability { major, minor } = self.architecture;
        let suffix = match self.variant {
            Variant::Plain => "",
            Variant::ArchitectureSpecific => "a",
            Variant::FamilySpecific => "f",
        };
        write!(f, "{prefix}_{major}{minor}{suffix}")
    }
}
