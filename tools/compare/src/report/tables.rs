//! A run as Markdown tables, padded so that they also read well in a terminal.

use std::collections::BTreeSet;

use clap::ValueEnum;

use super::rounded;
use super::targets::{self, Outcome};
use crate::plan::Row;
use crate::results::{Metric, Results, Spread};

pub fn markdown(results: &Results) -> String {
    let stolen =
        Vec::from_iter(results.stolen_percents.iter().map(|it| format!("{it:.1}%"))).join(", ");
    let mut text =
        format!("{} Of each run's CPU time, the hypervisor took {stolen}.\n\n", results.host);
    for failure in &results.failures {
        text += &format!("**Failed, and left out:** {failure}\n\n");
    }
    let outcomes = targets::judge(results);
    if !outcomes.is_empty() {
        let met = outcomes.iter().filter(|outcome| outcome.is_met()).count();
        text += &format!("### Targets\n\n{met} of {} are met. ", outcomes.len());
        text += "Where a target has several rivals, the table names the strongest.\n\n";
        let header = ["Workload", "Measure", "Of", "Against", "Ratio", "Target", "Result"];
        text += &table(header.map(str::to_owned).into(), outcomes.iter().map(verdict).collect());
    }
    text + &Row::value_variants()
        .iter()
        .filter_map(|&row| figures(results, row))
        .collect::<String>()
}

fn verdict(outcome: &Outcome) -> Vec<String> {
    let target = outcome.target;
    vec![
        target.row.title().into(),
        target.metric.title().into(),
        target.ours.title().into(),
        outcome.rival_title().into(),
        ratio(outcome.ratio),
        format!("{} {}", if target.metric.higher_is_better() { '≥' } else { '≤' }, target.bound),
        match outcome.doubt {
            _ if !outcome.reaches_bound() => "**missed**".into(),
            Some(doubt) => format!("open: {doubt}"),
            None => "met".into(),
        },
    ]
}

/// Every contender's medians in one row, with the first contender's ratio to each.
fn figures(results: &Results, row: Row) -> Option<String> {
    let measured = results.samples.iter().filter(|sample| sample.figure.0 == row);
    let metrics: BTreeSet<_> = measured.map(|sample| sample.figure.1).collect();
    let (&main, ours) = (metrics.first()?, row.contenders()[0]);
    let mut header = vec!["Contender".to_owned()];
    header.extend(metrics.iter().map(|metric| format!("{} ({})", metric.title(), metric.unit())));
    header.insert(2, format!("{} ÷ this", ours.title()));
    let mut lines = Vec::new();
    for contender in row.contenders() {
        if results.spread(row, (contender, main)).is_none() {
            continue;
        }
        let median = |&metric| match (metric, results.spread(row, (contender, metric))) {
            (_, None) => String::new(),
            (Metric::Compactions, Some(spread)) => spread.median.to_string(),
            // Rounding must not hide a loss, nor must the median.
            (Metric::ReadBack, Some(spread)) => ((spread.low * 100.0).floor() / 100.0).to_string(),
            (_, Some(spread)) => rounded(spread.median),
        };
        let mut line = vec![contender.title().to_owned()];
        line.extend(metrics.iter().map(median));
        let against = results.ratio(row, (ours, main), (contender, main));
        line.insert(2, against.filter(|_| contender != ours).map(ratio).unwrap_or_default());
        lines.push(line);
    }
    Some(format!("### {}\n\n{}", row.title(), table(header, lines)))
}

fn ratio(Spread { low, median, high }: Spread) -> String {
    format!("{median:.2} ({low:.2} to {high:.2})")
}

fn table(header: Vec<String>, mut lines: Vec<Vec<String>>) -> String {
    lines.insert(0, header);
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
    let widths: Vec<_> = (0..lines[0].len()).filter_map(width).collect();
    lines.insert(1, widths.iter().map(|&width| "-".repeat(width)).collect());
    let mut text = String::new();
    for line in lines {
        text.extend(line.iter().zip(&widths).map(|(cell, &width)| format!("| {cell:width$} ")));
        text += "|\n";
    }
    text + "\n"
}
