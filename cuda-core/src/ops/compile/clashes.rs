//! Symbols that both LTO code and another unit define, of which nvJitLink picks one without a word.
//!
//! LTO code cannot be read, but the linker does refuse two pieces of it that define one symbol. So
//! it is linked, with nothing kept, against a stand-in that defines all that the other units do.

use std::collections::BTreeMap;

use super::find::FoundLinker;
use super::linker::link_on_new_thread;
use super::units::{Unit, Units, defined_twice};
use super::{CompileError, Compiler, Program, Target};
use crate::base::Result;

const STAND_IN: &str = "the other units";

fn definition(symbol: &str) -> String {
    format!("extern \"C\" __device__ void {symbol}() {{}}\n")
}

impl Compiler {
    pub(super) fn check_clashes(
        &self,
        linker: &FoundLinker,
        units: &Units,
        target: Target,
    ) -> Result<()> {
        let mut owners = BTreeMap::new();
        for unit in units.iter().filter(|_| units.has_lto()) {
            owners.extend(unit.image.outline.exported.iter().map(|it| (&**it, &*unit.name)));
        }
        let Some(stand_in) = self.stand_in_for(&mut owners, target)? else { return Ok(()) };
        let options = ["-lto", "-kernels-used=__ferrule_none", &format!("-arch={target}")];
        let options = options.map(str::to_owned);
        let clash_in = |optimised: &[&Unit]| {
            let all = optimised.iter().copied().chain([&stand_in]);
            let outcome = link_on_new_thread(self, linker, &Vec::from_iter(all), &options)?;
            // Any other fault is for the real link to report.
            let log = outcome.err().map(|(_, log)| log).unwrap_or_default();
            let line = log.lines().find(|it| it.contains(STAND_IN) && it.contains("multiply"));
            let symbol = line.and_then(|line| line.rsplit('\'').nth(1));
            Ok::<_, crate::base::Error>(symbol.and_then(|symbol| owners.get_key_value(symbol)))
        };
        let optimised = Vec::from_iter(units.iter().filter(|unit| unit.is_lto));
        if clash_in(&optimised)?.is_none() {
            return Ok(());
        }
        for unit in optimised {
            if let Some((symbol, owner)) = clash_in(&[unit])? {
                return Err(defined_twice(symbol, &unit.name, owner));
            }
        }
        Ok(())
    }

    /// LTO code that defines the symbols. It leaves out those that CUDA C++ cannot define.
    fn stand_in_for(
        &self,
        symbols: &mut BTreeMap<&str, &str>,
        target: Target,
    ) -> Result<Option<Unit>> {
        symbols
            .retain(|symbol, _| symbol.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_'));
        let uncached =
            Self { may_use_driver: self.may_use_driver, ..Self::of(self.install.clone()) };
        while !symbols.is_empty() {
            let source = String::from_iter(symbols.keys().map(|symbol| definition(symbol)));
            let error = match uncached
                .compile(&Program::new(source), Target::lto(target.architecture))
            {
                Ok(code) => return Unit::plain(STAND_IN.into(), code.image(), target).map(Some),
                Err(error) => error,
            };
            // The log quotes each line at fault.
            let log = error.downcast_ref::<CompileError>().map_or("", CompileError::log);
            let count = symbols.len();
            symbols.retain(|symbol, _| !log.contains(definition(symbol).trim_end()));
            if symbols.len() == count {
                return Err(error);
            }
        }
        Ok(None)
    }
}
