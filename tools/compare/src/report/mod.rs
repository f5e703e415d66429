//! A run as tables and a chart, and their place in the manual.

mod chart;
mod tables;
mod targets;

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Result, bail};

pub use self::tables::markdown;
use crate::plan::MIB;
use crate::results::Results;

const BEGIN: &str = "<!-- compare:begin -->";
const END: &str = "<!-- compare:end -->";

pub fn write(results: &Results, docs: &Path) -> Result<()> {
    let path = docs.join("performance.md");
    let page = match fs::read_to_string(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            format!("# Performance\n\n{BEGIN}\n{END}\n")
        }
        page => page?,
    };
    let section = format!(
        "![blockyard against fio and the best peer in each workload](performance.svg)\n\n{}{}",
        markdown(results),
        method(results),
    );
    let page = splice(&page, &section)?;
    fs::create_dir_all(docs)?;
    fs::write(docs.join("performance.svg"), chart::svg(&targets::judge(results)))?;
    Ok(fs::write(path, page)?)
}

fn method(results: &Results) -> String {
    format!(
        include_str!("method.md"),
        runs = results.runs,
        rounds = results.rounds,
        set = results.scale.set_bytes / MIB,
        half_set = results.scale.set_bytes / 2 / MIB,
        memory = results.scale.memory_bytes() / MIB,
        seconds = results.scale.time_box.as_secs_f64(),
    )
}

fn splice(page: &str, section: &str) -> Result<String> {
    match page.split_once(BEGIN).map(|(before, rest)| (before, rest.split_once(END))) {
        Some((before, Some((_, after)))) => Ok(format!("{before}{BEGIN}\n{section}{END}{after}")),
        _ => bail!("performance.md needs a line {BEGIN} and, after it, a line {END}"),
    }
}

/// Three significant digits, with separators between thousands.
fn rounded(value: f64) -> String {
    if !value.is_normal() {
        return value.to_string();
    }
    let decimals = 2 - value.abs().log10().floor() as i32;
    let step = 10f64.powi(-decimals);
    let mut text = format!("{:.*}", decimals.max(0) as usize, (value / step).round() * step);
    if value >= 1000.0 {
        (1..=text.len() - 3).rev().step_by(3).for_each(|index| text.insert(index, ','));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_marked_section_is_replaced() {
        let page = splice(&format!("above\r\n{BEGIN}\r\nold\r\n{END}\r\nbelow"), "new\n").unwrap();
        assert_eq!(page, format!("above\r\n{BEGIN}\nnew\n{END}\r\nbelow"));
        assert!(splice(&format!("{END}\n{BEGIN}\nprose"), "new\n").is_err());
    }

    #[test]
    fn figures_keep_three_digits() {
        let texts = [0.0, 0.12345, 12.345, 123.45, 1234.5, 123_456.0, 1_234_567.0].map(rounded);
        assert_eq!(texts, ["0", "0.123", "12.3", "123", "1,230", "123,000", "1,230,000"]);
    }
}
