//! A file of prompts, as people type it and as Python, NumPy and spreadsheets write it.
//!
//! A prompt is a line of token ids, or a list of them in brackets, which may wrap. Such lists may be
//! in one outer list. A comment starts with `# `.

use std::mem;
use std::path::Path;

use super::config::Config;
use super::{Result, text};

const MOST_BYTES: u64 = 256 << 20;

/// A line's number, and what is wrong there.
type Problem = (usize, String);

/// Prompts of at most `longest` tokens.
pub(crate) fn read(path: &Path, longest: usize, config: &Config) -> Result<Vec<Vec<u32>>> {
    let name = path.display();
    let text = text::read(path, MOST_BYTES).map_err(|error| format!("{name}: {error}"))?;
    let mut parser = Parser { longest, vocabulary: config.vocabulary, ..Parser::default() };
    parser.file(&text).map_err(|(line, problem)| format!("{name}:{line}: {problem}"))?;
    if parser.prompts.is_empty() {
        return Err(format!("{name} holds no request").into());
    }
    Ok(parser.prompts)
}

#[derive(Default)]
struct Parser {
    longest: usize,
    vocabulary: usize,
    prompts: Vec<Vec<u32>>,
    /// The line of each bracket that is open.
    open: Vec<usize>,
    /// The text since the last bracket.
    pending: String,
    /// Whether the last bracket was a `[`, so that the next `]` ends a prompt.
    is_in_prompt: bool,
    /// The last line and its count of commas, if it may go on in the next.
    ended_by_comma: Option<(usize, usize)>,
}

impl Parser {
    fn file(&mut self, text: &str) -> Result<(), Problem> {
        for (line, number) in text.lines().flat_map(|line| line.split('\r')).zip(1..) {
            let line = line.split("# ").next().unwrap_or_default().trim();
            if !self.open.is_empty() || line.contains(['[', ']']) {
                self.bracketed_line(line, number)?;
            } else if !is_only_separators(line) {
                self.plain_line(line, number)?;
            }
        }
        self.open.pop().map_or(Ok(()), |line| Err((line, "this [ is never closed".into())))
    }

    fn plain_line(&mut self, line: &str, number: usize) -> Result<(), Problem> {
        // A spreadsheet pads short rows with empty cells, so all of its rows have as many commas.
        let commas = line.matches(',').count();
        if let Some((before, _)) = self.ended_by_comma.filter(|&(_, theirs)| theirs != commas) {
            let problem = "the line ends with a comma; remove that, or put a wrapped prompt in [ ]";
            return Err((before, problem.into()));
        }
        self.ended_by_comma = line.ends_with(',').then_some((number, commas));
        self.prompt(line, number)
    }

    fn bracketed_line(&mut self, line: &str, number: usize) -> Result<(), Problem> {
        let refuse = |problem: &str| Err((number, problem.to_owned()));
        self.ended_by_comma = None;
        for piece in line.split_inclusive(['[', ']']) {
            self.pending += piece.trim_end_matches(['[', ']']);
            match piece.chars().next_back() {
                Some('[') if self.open.len() == 2 => return refuse("lists go more than two deep"),
                Some('[') => {
                    self.skip_separators(number)?;
                    self.open.push(number);
                    self.is_in_prompt = true;
                }
                Some(']') => match self.open.pop() {
                    None => return refuse("this ] closes nothing"),
                    Some(start) if mem::take(&mut self.is_in_prompt) => {
                        let ids = mem::take(&mut self.pending);
                        self.prompt(&ids, start)?;
                    }
                    Some(_) => self.skip_separators(number)?,
                },
                _ => {}
            }
        }
        self.pending.push(' ');
        if self.is_in_prompt { Ok(()) } else { self.skip_separators(number) }
    }

    fn skip_separators(&mut self, number: usize) -> Result<(), Problem> {
        let text = mem::take(&mut self.pending);
        if is_only_separators(&text) {
            return Ok(());
        }
        Err((number, format!("{} is outside a prompt's brackets", quoted(text.trim()))))
    }

    fn prompt(&mut self, ids: &str, number: usize) -> Result<(), Problem> {
        let ids = ids.trim_end_matches(is_separator);
        // One separator for the prompt, so that "1 024,2" or a missing id is an error.
        let mark = [';', ','].into_iter().find(|&mark| ids.contains(mark));
        let words = ids.split(|c: char| mark.map_or(c.is_whitespace(), |mark| c == mark));
        let words = words.map(str::trim).filter(|word| mark.is_some() || !word.is_empty());
        let prompt = match (words.clone().count(), self.longest) {
            (0, _) => Err("the prompt is empty".into()),
            (len, longest) if len > longest => {
                Err(format!("the prompt has {len} tokens, but there is room for {longest}"))
            }
            _ => words.map(|word| self.token(word)).collect(),
        };
        self.prompts.push(prompt.map_err(|problem| (number, problem))?);
        Ok(())
    }

    fn token(&self, word: &str) -> Result<u32, String> {
        let bare = word.strip_prefix('"').and_then(|it| it.strip_suffix('"')).unwrap_or(word);
        let digits = bare.strip_suffix(".0").unwrap_or(bare);
        // A leading zero shows a group of thousands, as in 1,024.
        let token = digits.parse().ok().filter(|_| digits == "0" || !digits.starts_with('0'));
        let token = token.filter(|&token| (token as usize) < self.vocabulary);
        token.ok_or_else(|| format!("{} is not a token id below {}", quoted(word), self.vocabulary))
    }
}

fn is_separator(c: char) -> bool {
    c == ',' || c == ';' || c.is_whitespace()
}

fn is_only_separators(text: &str) -> bool {
    text.chars().all(is_separator)
}

/// The start of `text`, for a message.
fn quoted(text: &str) -> String {
    format!("{:?}", format!("{text:.40}"))
}
