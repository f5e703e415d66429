//! The values of fio's options: numbers with its units and arithmetic, ranges, pairs and splits.

use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::Amount;

/// 1 PiB, or 35 years in microseconds. Below this, floats are exact and sums do not overflow.
pub(super) const MAX_NUMBER: u64 = 1 << 50;
const MAX_NESTING: usize = 32;

#[derive(Clone, Copy)]
pub(super) struct Value<'a> {
    pub text: &'a str,
    pub kb_base: u64,
}

impl<'a> Value<'a> {
    /// A bare flag is on.
    pub fn flag(self) -> Result<bool> {
        match self.text {
            "" | "1" => Ok(true),
            "0" => Ok(false),
            _ => bail!("it must be 0 or 1"),
        }
    }

    /// The word of `words` that this is, in any letter case.
    pub fn word(self, words: &'static str) -> Result<&'static str> {
        let found = words.split(' ').find(|word| word.eq_ignore_ascii_case(self.text));
        found.with_context(|| format!("only these are supported: {}", words.replace(' ', ", ")))
    }

    /// `WORD` or `WORD:REST`.
    pub fn kind(self, words: &'static str) -> Result<(&'static str, Option<Self>)> {
        let (word, rest) = self.text.split_once(':').unzip();
        let with = |text: &'a str| Self { text: text.trim(), ..self };
        Ok((with(word.unwrap_or(self.text)).word(words)?, rest.map(with)))
    }

    /// A size or a count.
    pub fn number(self) -> Result<u64> {
        evaluate(self.text, 1.0, &|unit| size_unit(unit, self.kb_base))
    }

    pub fn signed(self) -> Result<i64> {
        match self.text.strip_prefix('-') {
            Some(text) => Ok(-(Self { text, ..self }.number()? as i64)),
            None => Ok(self.number()? as i64),
        }
    }

    /// The number before a percent sign. bench-fio writes two, and fio lets it.
    pub fn percentage(self) -> Option<Self> {
        let text = self.text.strip_suffix('%')?.trim_end_matches(['%', ' ']);
        Some(Self { text, ..self })
    }

    /// Bytes, or a percentage of a file. To fio, 0 leaves it unset.
    pub fn amount(self) -> Result<Option<Amount>> {
        Ok(match self.percentage() {
            Some(percent) => {
                let percent = percent.within(0..=100)?;
                (percent > 0).then_some(Amount::Percent(percent))
            }
            None => self.unless_zero()?.map(Amount::Bytes),
        })
    }

    pub fn within(self, range: RangeInclusive<u64>) -> Result<u64> {
        let number = self.number()?;
        ensure!(range.contains(&number), "it must be from {} to {}", range.start(), range.end());
        Ok(number)
    }

    /// To fio, 0 leaves a size or a count unset.
    pub fn unless_zero(self) -> Result<Option<u64>> {
        Ok(Some(self.number()?).filter(|&number| number > 0))
    }

    /// A number without a unit is in `implied`.
    pub fn time(self, implied: Duration) -> Result<Duration> {
        evaluate(self.text, implied.as_micros() as f64, &time_unit).map(Duration::from_micros)
    }

    pub fn fraction(self) -> Result<f64> {
        let number = self.text.parse().ok().filter(|number: &f64| number.is_finite());
        number.with_context(|| format!("{:?} is not a number, such as 0.8", self.text))
    }

    /// The parts between `separators` that are outside parentheses.
    pub fn parts(self, separators: &'a [char]) -> impl Iterator<Item = Self> {
        let mut depth = 0;
        let is_separator = move |c| {
            depth += i32::from(c == '(') - i32::from(c == ')');
            depth == 0 && separators.contains(&c)
        };
        self.text.split(is_separator).map(move |text| Self { text: text.trim(), ..self })
    }

    /// `LEAST-MOST` in either order, or one value for both.
    pub fn range<T: Copy + Ord>(self, parse: impl Fn(Self) -> Result<T>) -> Result<(T, T)> {
        match self.parts(&['-', ':']).map(parse).collect::<Result<Vec<_>>>()?[..] {
            [only] => Ok((only, only)),
            [one, other] => Ok((one.min(other), one.max(other))),
            _ => bail!("a range has two ends, such as 4k-64k"),
        }
    }

    /// A number for each direction. Colons and dashes separate them as commas do.
    pub fn per_direction<T>(
        self,
        pair: &mut [T; 2],
        parse: impl FnMut(Self, &T) -> Result<T>,
    ) -> Result<()> {
        ensure!(!self.text.starts_with('-'), "the number is negative");
        Self::fill(Vec::from_iter(self.parts(&[',', ':', '-'])), pair, parse)
    }

    /// A range or a split for each direction.
    pub fn per_direction_list<T>(
        self,
        pair: &mut [T; 2],
        parse: impl FnMut(Self, &T) -> Result<T>,
    ) -> Result<()> {
        Self::fill(Vec::from_iter(self.parts(&[','])), pair, parse)
    }

    /// The parts are for reads, writes and trims. The last also stands for those after it, and an
    /// empty one changes nothing. No job trims.
    fn fill<T>(
        parts: Vec<Self>,
        pair: &mut [T; 2],
        mut parse: impl FnMut(Self, &T) -> Result<T>,
    ) -> Result<()> {
        ensure!(parts.len() <= 3, "it has at most three parts: read,write,trim");
        for (direction, slot) in pair.iter_mut().enumerate() {
            let part = parts[direction.min(parts.len() - 1)];
            if !part.text.is_empty() {
                *slot = parse(part, slot)?;
            }
        }
        Ok(())
    }

    /// `VALUE/PERCENT:VALUE/PERCENT...`, where those without a percentage share what is left. If
    /// all have one, the greatest takes it.
    pub fn split(self, parse: impl Fn(Self) -> Result<u64>) -> Result<Vec<(u64, u64)>> {
        let mut entries = Vec::new();
        for entry in self.parts(&[':']) {
            let parts = Vec::from_iter(entry.parts(&['/']));
            ensure!(parts.len() <= 2, "{:?} is not VALUE/PERCENT", entry.text);
            let share = parts.get(1).filter(|share| !share.text.is_empty());
            let share = share.map(|share| share.within(0..=100)).transpose()?;
            entries.push((parse(parts[0])?, share.filter(|&share| share > 0)));
        }
        let given: u64 = entries.iter().filter_map(|entry| entry.1).sum();
        let mut blanks = entries.iter().filter(|entry| entry.1.is_none()).count() as u64;
        ensure!(given <= 100, "the percentages add up to {given}, not 100");
        let mut left = 100 - given;
        if let Some((_, Some(greatest))) = entries.iter_mut().max_by_key(|entry| entry.1)
            && blanks == 0
        {
            *greatest += left;
        }
        let mut share_of_rest = || {
            let share = left / blanks;
            (left, blanks) = (left - share, blanks - 1);
            share
        };
        Ok(entries.iter().map(|it| (it.0, it.1.unwrap_or_else(&mut share_of_rest))).collect())
    }
}

/// By default `k` and `kb` are 1,024 and `kib` is 1,000: the reverse of SI.
fn size_unit(unit: &str, kb_base: u64) -> Option<f64> {
    if unit == "b" {
        return Some(1.0);
    }
    let (letter, rest) = unit.split_at_checked(1)?;
    let base = match (rest, kb_base) {
        ("" | "b" | "i", base) => base,
        ("ib", 1024) => 1000,
        ("ib", _) => 1024,
        _ => return None,
    };
    Some(base.pow("kmgtp".find(letter)? as u32 + 1) as f64)
}

/// In microseconds.
fn time_unit(unit: &str) -> Option<f64> {
    Some(match unit {
        "us" | "usec" => 1.0,
        "ms" | "msec" => 1e3,
        "s" | "sec" => 1e6,
        "m" => 60e6,
        "h" => 3600e6,
        "d" => 86400e6,
        _ => return None,
    })
}

/// A whole number with a unit, or arithmetic in parentheses. With no unit, it counts `implied`s.
fn evaluate(text: &str, implied: f64, unit: &dyn Fn(&str) -> Option<f64>) -> Result<u64> {
    let lower = text.to_ascii_lowercase();
    let mut parser = Arithmetic { rest: &lower, unit, has_unit: false };
    let value = if text.starts_with('(') {
        parser.expression(0, 0)?
    } else {
        ensure!(!text.contains('.'), "fio takes no fraction here; use a smaller unit");
        parser.number()?
    };
    ensure!(parser.rest.is_empty(), "{:?} does not belong after the number", parser.rest);
    let value = value * if parser.has_unit { 1.0 } else { implied };
    ensure!((0.0..=MAX_NUMBER as f64).contains(&value), "the number is negative or too large");
    Ok(value as u64)
}

struct Arithmetic<'a> {
    rest: &'a str,
    unit: &'a dyn Fn(&str) -> Option<f64>,
    has_unit: bool,
}

impl<'a> Arithmetic<'a> {
    /// Takes operators that bind at least as tightly as `binding`.
    fn expression(&mut self, binding: u8, depth: usize) -> Result<f64> {
        ensure!(depth < MAX_NESTING, "arithmetic nests at most {MAX_NESTING} deep");
        let mut value = if self.skip('(') {
            let inner = self.expression(0, depth + 1)?;
            ensure!(self.skip(')'), "a ( has no )");
            inner
        } else {
            self.number()?
        };
        loop {
            self.rest = self.rest.trim_start();
            let (own, right, apply): (u8, u8, fn(f64, f64) -> f64) = match self.rest.get(..1) {
                Some("+") => (0, 1, |a, b| a + b),
                Some("-") => (0, 1, |a, b| a - b),
                Some("*") => (1, 2, |a, b| a * b),
                Some("/") => (1, 2, |a, b| a / b),
                Some("%") => (1, 2, |a, b| a % b),
                Some("^") => (2, 2, f64::powf),
                _ => return Ok(value),
            };
            if own < binding {
                return Ok(value);
            }
            self.rest = &self.rest[1..];
            value = apply(value, self.expression(right, depth + 1)?);
        }
    }

    fn number(&mut self) -> Result<f64> {
        self.rest = self.rest.trim_start();
        let whole = self.rest;
        let number = match self.rest.strip_prefix("0x") {
            Some(digits) => {
                self.rest = digits;
                u64::from_str_radix(self.take(|c| c.is_ascii_hexdigit()), 16).ok().map(|n| n as f64)
            }
            None => self.take(|c| c.is_ascii_digit() || c == '.').parse().ok(),
        };
        let number = number.with_context(|| format!("{whole:?} is not a number"))?;
        match self.take(|c| c.is_ascii_alphabetic()) {
            "" => Ok(number),
            unit => {
                self.has_unit = true;
                Ok(number * (self.unit)(unit).with_context(|| format!("{unit:?} is not a unit"))?)
            }
        }
    }

    fn take(&mut self, belongs: impl Fn(char) -> bool) -> &'a str {
        let taken;
        (taken, self.rest) =
            self.rest.split_at(self.rest.find(|c| !belongs(c)).unwrap_or(self.rest.len()));
        taken
    }

    fn skip(&mut self, expected: char) -> bool {
        self.rest.trim_start().strip_prefix(expected).map(|rest| self.rest = rest).is_some()
    }
}
