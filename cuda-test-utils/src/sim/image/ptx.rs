//! Enough of PTX to list a module's declarations and to notice text that is not PTX.

use super::{Entry, Image, Rejection, Variable, is_built_in};
use crate::sim::DriverVersion;
use crate::sim::code::{INVALID_IMAGE, INVALID_PTX, UNSUPPORTED_PTX_VERSION};

const OPCODES: &str = "abs activemask add addc alloca and applypriority atom bar barrier bfe bfi \
    bfind bmsk bra brev brkpt brx call clusterlaunchcontrol clz cnot copysign cos cp createpolicy \
    cvt cvta discard div dp2a dp4a elect ex2 exit fence fma fns getctarank griddepcontrol \
    isspacep istypep ld ldmatrix ldu lg2 lop3 mad mad24 madc mapa match max mbarrier membar min \
    mma mov movmatrix mul mul24 multimem nanosleep neg not or pmevent popc prefetch prefetchu \
    prmt rcp red redux rem ret rsqrt sad selp set setmaxnreg setp shf shfl shl shr sin slct sqrt \
    st stackrestore stacksave stmatrix sub subc suld suq sured sust szext tanh tcgen05 tensormap \
    testp tex tld4 trap txq vote wgmma wmma xor";

/// The simulated device's architecture.
pub(super) const ARCHITECTURE: u32 = 90;

/// Splits at white space and punctuation, without comments and strings. Gives line numbers too.
fn tokenize(text: &str) -> Vec<(&str, usize)> {
    let is_word = |c: char| c.is_alphanumeric() || "_$%.-".contains(c);
    let (mut tokens, mut rest, mut line) = (Vec::new(), text, 1);
    while let Some(first) = rest.chars().next() {
        let through = |end: &str| rest[1..].find(end).map_or(rest.len(), |at| 1 + at + end.len());
        let (len, is_token) = match first {
            '/' if rest.starts_with("//") => (through("\n"), false),
            '/' if rest.starts_with("/*") => (through("*/"), false),
            '"' => (through("\""), false),
            _ if is_word(first) => (rest.find(|c| !is_word(c)).unwrap_or(rest.len()), true),
            _ => (first.len_utf8(), !first.is_whitespace()),
        };
        if is_token {
            tokens.push((&rest[..len], line));
        } else {
            line += rest[..len].matches('\n').count();
        }
        rest = &rest[len..];
    }
    tokens
}

fn integer(token: &str) -> Option<u64> {
    let token = token.trim_end_matches('U');
    match token.split_at_checked(2) {
        Some(("0x" | "0X" | "0f" | "0F" | "0d" | "0D", digits)) => {
            u64::from_str_radix(digits, 16).ok()
        }
        _ => token.parse().ok().or_else(|| token.parse::<i64>().ok().map(|value| value as u64)),
    }
}

/// The bytes of a type such as `.u32`.
fn type_size(token: &str) -> Option<u64> {
    let bits = token.strip_prefix('.')?.strip_prefix(['b', 'u', 's', 'f'])?;
    Some(bits.parse::<u64>().ok().filter(|bits| (8..=128).contains(bits))? / 8)
}

#[derive(Default)]
struct Declaration<'a> {
    name: &'a str,
    element: u64,
    alignment: u64,
    len: u64,
}

struct Parser<'a> {
    tokens: Vec<(&'a str, usize)>,
    position: usize,
}

type Parsed<T> = Result<T, Rejection>;

impl<'a> Parser<'a> {
    fn peek(&self) -> &'a str {
        self.tokens.get(self.position).map_or("", |token| token.0)
    }

    fn next(&mut self) -> Parsed<&'a str> {
        let token = self.peek();
        if token.is_empty() {
            return Err(self.reject("the text ends too early"));
        }
        self.position += 1;
        Ok(token)
    }

    fn accept(&mut self, token: &str) -> bool {
        let is_there = self.peek() == token;
        self.position += usize::from(is_there);
        is_there
    }

    fn line(&self) -> usize {
        self.tokens.get(self.position.saturating_sub(1)).map_or(1, |token| token.1)
    }

    fn reject(&self, problem: &str) -> Rejection {
        let log = format!("ptxas application ptx input, line {}; error   : {problem}", self.line());
        Rejection { code: INVALID_PTX, log }
    }

    fn unexpected(&self, token: &str) -> Rejection {
        self.reject(&format!("syntax error near '{token}'"))
    }

    fn number(&mut self) -> Parsed<u64> {
        let token = self.next()?;
        integer(token).ok_or_else(|| self.unexpected(token))
    }

    fn skip_line(&mut self) {
        let line = self.line();
        while self.tokens.get(self.position).is_some_and(|token| token.1 == line) {
            self.position += 1;
        }
    }

    fn skip_past(&mut self, end: &str) -> Parsed<()> {
        while self.next()? != end {}
        Ok(())
    }

    /// What follows a state space: `.align 8 .b8 name[16]`.
    fn declaration(&mut self) -> Parsed<Declaration<'a>> {
        let mut declared = Declaration::default();
        let mut is_pointer = false;
        while declared.name.is_empty() {
            match self.next()? {
                ".align" => {
                    // After `.ptr` it is the pointee that is aligned.
                    let alignment = self.number()?;
                    declared.alignment = if is_pointer { declared.alignment } else { alignment };
                }
                ".attribute" => self.skip_past(")")?,
                word if word.starts_with('.') => {
                    is_pointer |= word.starts_with(".ptr");
                    declared.element = type_size(word).unwrap_or(declared.element);
                }
                name if declared.element > 0 => declared.name = name,
                other => return Err(self.unexpected(other)),
            }
        }
        declared.len = declared.element;
        while self.accept("[") {
            let count = if self.peek() == "]" { 0 } else { self.number()? };
            declared.len = declared.len.saturating_mul(count);
            self.skip_past("]")?;
        }
        declared.alignment = declared.alignment.max(declared.element);
        Ok(declared)
    }

    fn variable(&mut self) -> Parsed<Variable> {
        let Declaration { name, element, len, .. } = self.declaration()?;
        let mut initial = Vec::new();
        while !self.accept(";") {
            let token = self.next()?;
            let float = token.parse::<f64>().ok().map(|value| match element {
                4 => (value as f32).to_bits().into(),
                _ => value.to_bits(),
            });
            if let Some(bits) = integer(token).or(float) {
                initial.extend(&u128::from(bits).to_le_bytes()[..element as usize]);
            }
        }
        Ok(Variable { name: name.into(), len: len.max(initial.len() as u64), initial })
    }

    fn extents(&mut self) -> Parsed<[u32; 3]> {
        let mut extents = [1; 3];
        for extent in &mut extents {
            *extent = u32::try_from(self.number()?).unwrap_or(u32::MAX);
            if !self.accept(",") {
                break;
            }
        }
        Ok(extents)
    }

    fn entry(&mut self) -> Parsed<Entry> {
        const PARAMETER_SPACE: u64 = 32764;
        let mut entry = Entry { name: self.next()?.into(), ..Entry::default() };
        let mut end = 0u64;
        loop {
            match self.next()? {
                ".param" => {
                    let Declaration { alignment, len, .. } = self.declaration()?;
                    let offset = end.checked_next_multiple_of(alignment).unwrap_or(u64::MAX);
                    end = offset.saturating_add(len);
                    if end > PARAMETER_SPACE {
                        return Err(self.reject("the kernel uses too much parameter space"));
                    }
                    entry.params.push((offset as usize, len as usize));
                }
                ".reqntid" => entry.block = Some(self.extents()?),
                ".explicitcluster" => entry.needs_cluster = true,
                ".maxclusterrank" => entry.largest_cluster = Some(self.extents()?[0]),
                ".maxntid" => {
                    entry.max_threads = self.extents()?.into_iter().reduce(u32::saturating_mul);
                }
                ".reqnctapercluster" => entry.cluster = Some(self.extents()?),
                "{" => break,
                "(" | ")" | "," | ";" => {}
                other if other.starts_with('.') || integer(other).is_some() => {}
                other => return Err(self.unexpected(other)),
            }
        }
        [entry.static_shared, entry.stack] = self.body()?;
        Ok(entry)
    }

    /// Checks each statement's opcode up to the closing brace. Returns the shared and the local
    /// memory declared.
    fn body(&mut self) -> Parsed<[u32; 2]> {
        let (mut depth, mut shared, mut local) = (1, 0u64, 0u64);
        while depth > 0 {
            match self.next()? {
                "{" => depth += 1,
                "}" => depth -= 1,
                ";" => {}
                "@" => {
                    self.accept("!");
                    self.next()?;
                }
                ".loc" => self.skip_line(),
                ".shared" => shared = shared.saturating_add(self.declaration()?.len),
                ".local" => local = local.saturating_add(self.declaration()?.len),
                word => {
                    let opcode = word.split('.').next().unwrap_or_default();
                    if opcode.is_empty() || OPCODES.split(' ').any(|known| known == opcode) {
                        self.skip_past(";")?;
                    } else if !self.accept(":") {
                        return Err(self.reject(&format!("unknown instruction '{word}'")));
                    }
                }
            }
        }
        Ok([shared, local].map(|bytes| u32::try_from(bytes).unwrap_or(u32::MAX)))
    }

    fn function(&mut self) -> Parsed<()> {
        loop {
            match self.next()? {
                ";" => return Ok(()),
                "{" => return self.body().map(drop),
                _ => {}
            }
        }
    }

    /// A function that another module must define. It is an error only if it is used.
    fn external_function(&mut self) -> Parsed<()> {
        if self.accept("(") {
            self.skip_past(")")?;
        }
        let name = self.next()?;
        if !is_built_in(name) && self.tokens[self.position..].iter().any(|token| token.0 == name) {
            let log = format!("ptxas fatal   : Unresolved extern function '{name}'");
            return Err(Rejection { code: INVALID_PTX, log });
        }
        self.skip_past(";")
    }

    fn version(&mut self, driver: DriverVersion) -> Parsed<()> {
        let token = self.next()?;
        let parts = token.split_once('.');
        let parsed =
            parts.and_then(|(major, minor)| major.parse::<u16>().ok().zip(minor.parse().ok()));
        let (major, minor) = parsed.ok_or_else(|| self.unexpected(token))?;
        // PTX 8.x came with CUDA 12.x and 9.x with 13.x, never with an earlier minor version.
        if major >= 8 && DriverVersion::new(major.saturating_add(4), minor) > driver {
            let rejection = self.reject(&format!("unsupported .version {token}"));
            return Err(Rejection { code: UNSUPPORTED_PTX_VERSION, ..rejection });
        }
        Ok(())
    }

    fn target(&mut self) -> Parsed<u32> {
        let token = self.next()?;
        let number = token.trim_start_matches("sm_").trim_end_matches(['a', 'f']).parse();
        let target = number.map_err(|_| self.unexpected(token))?;
        if target > ARCHITECTURE {
            return Err(self.reject(&format!("{token} is newer than the device's architecture")));
        }
        while self.accept(",") {
            self.next()?;
        }
        Ok(target)
    }
}

pub(crate) fn parse(text: &str, driver: DriverVersion) -> Parsed<Image> {
    let mut parser = Parser { tokens: tokenize(text), position: 0 };
    if !parser.accept(".version") {
        let code = if text.contains(".version") { INVALID_PTX } else { INVALID_IMAGE };
        return Err(Rejection { code, ..parser.reject("missing .version directive at the start") });
    }
    parser.version(driver)?;
    let mut image = Image::default();
    while !parser.peek().is_empty() {
        match parser.next()? {
            ".target" => image.target = parser.target()?,
            ".address_size" => _ = parser.number()?,
            ".file" => parser.skip_line(),
            ".section" => parser.skip_past("}")?,
            ".extern" if parser.accept(".func") => parser.external_function()?,
            ".visible" | ".weak" | ".extern" | ".common" => {}
            ".entry" => image.entries.push(parser.entry()?),
            ".func" => parser.function()?,
            ".global" | ".const" => image.variables.push(parser.variable()?),
            ".shared" | ".pragma" | ".alias" => parser.skip_past(";")?,
            other => return Err(parser.unexpected(other)),
        }
    }
    if image.target == 0 {
        return Err(parser.reject("missing .target directive"));
    }
    Ok(image)
}
