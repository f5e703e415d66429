//! Figures as one page that needs nothing else. `maud` escapes all that is put into it.

use std::time::{Duration, SystemTime};

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::chart::{self, Line, Ticks};
use super::text::{legend, shown};
use super::{Comparison, Figures, METRICS, Metric, PERCENTILES, Row, Sample, Spread};
use crate::output::printable;

pub fn page(comparison: &Comparison) -> String {
    let has_fio = comparison.fio_version.is_some();
    let title = if has_fio { "blockyard and fio" } else { "blockyard bench" };
    let rows = || comparison.rows.values().enumerate();
    let body = html! {
        dl {
            @for (name, value) in comparison.setting() { dt { (name) } dd { (value) } }
            dt { "Date" } dd { (humantime::format_rfc3339_seconds(SystemTime::now())) }
        }
        @for warning in comparison.warnings() { p.warning { (warning) } }
        @if has_fio {
            h2 { "Ratios to fio" }
            (overview(comparison))
            p.aside { (legend(comparison)) " Colour marks a ratio that fell on one side of 1 in every round." }
            h2 { "What differs by nature" }
            ul { @for difference in comparison.differences() { li { (difference) } } }
        }
        @for (index, row) in rows() { (section(index, row, has_fio)) }
    };
    document(title, body)
}

pub fn document(title: &str, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (title) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { (title) }
                (body)
            }
        }
    };
    page.into_string()
}

fn overview(comparison: &Comparison) -> Markup {
    // The ratio of operations is that of throughput.
    let metrics = || METRICS.iter().filter(|metric| metric.key != "iops");
    html! {
        .scrolls { table {
            tr { th { "job" } @for metric in metrics() { th { (metric.label) } } }
            @for (index, row) in comparison.rows.values().enumerate() {
                tr {
                    td { a href={ "#job" (index) } { (printable(&row.job.name)) } small { (row.describe()) } }
                    @for metric in metrics() {
                        @let [median, spread] = Spread::show(row.ratio(metric));
                        td { b class=(verdict(row, metric)) { (median) } small { (spread) } }
                    }
                }
            }
        } }
    }
}

fn section(index: usize, row: &Row, has_fio: bool) -> Markup {
    html! {
        section id={ "job" (index) } {
            h2 { (printable(&row.job.name)) small { (row.describe()) } }
            @if let Some(description) = &row.job.description { p { (printable(description)) } }
            .scrolls { table {
                tr {
                    th {}
                    th { span.key.ours {} "blockyard" }
                    @if has_fio { th { span.key.fio {} "fio" } th { "ratio" } th { "spread" } th.scale { span { "⅛" } span { "1" } span { "8" } } }
                }
                @for metric in &METRICS {
                    @let [ours, fio] = shown(row, metric);
                    @let [median, spread] = Spread::show(row.ratio(metric));
                    tr {
                        td { (metric.label) }
                        td { (ours) }
                        @if has_fio {
                            td { (fio) }
                            td { b class=(verdict(row, metric)) { (median) } }
                            td { (spread) }
                            td { @if let Some(ratio) = row.ratio(metric) { (chart::ratio(ratio, verdict(row, metric))) } }
                        }
                    }
                }
            } }
            .charts { (throughput(row)) (latency_over_time(row)) (latency_by_percentile(row)) }
        }
    }
}

fn verdict(row: &Row, metric: &Metric) -> &'static str {
    match row.ratio(metric).filter(|ratio| ratio.least > 1.0 || ratio.most < 1.0) {
        None => "even",
        Some(ratio) if (ratio.median > 1.0) == metric.unit.is_more_better() => "better",
        Some(_) => "worse",
    }
}

/// A faint line for each round, and a bold one for their median.
fn lines_of(row: &Row, points: impl Fn(&Figures) -> Vec<(f64, f64)>) -> Vec<Line> {
    let mut lines = Vec::new();
    for (side, faint, bold) in [(&row.fio, "fio round", "fio"), (&row.ours, "ours round", "ours")] {
        let rounds = Vec::from_iter(side.iter().map(&points));
        let longest = rounds.iter().max_by_key(|round| round.len()).cloned().unwrap_or_default();
        let median = |(x, _): (f64, f64)| {
            let values = rounds.iter().filter_map(|round: &Vec<(f64, f64)>| {
                Some(round[round.binary_search_by(|point| point.0.total_cmp(&x)).ok()?].1)
            });
            Some((x, Spread::of(values)?.median))
        };
        let medians = longest.into_iter().filter_map(median).collect();
        lines.extend(rounds.into_iter().map(|points| Line { class: faint, points }));
        lines.push(Line { class: bold, points: medians });
    }
    lines
}

/// The lines of what `value` gives for each slot of time.
fn timelines(row: &Row, value: impl Fn(&Sample) -> Option<f64>) -> Vec<Line> {
    let slot = row.slot().as_secs_f64();
    lines_of(row, |figures| {
        let samples = figures.timeline.iter().enumerate();
        samples.filter_map(|(index, it)| Some(((index as f64 + 0.5) * slot, value(it)?))).collect()
    })
}

fn throughput(row: &Row) -> Markup {
    let lines = timelines(row, |sample| Some(sample.bytes_per_second));
    let points = || lines.iter().flat_map(|line| &line.points);
    if points().next().is_none() {
        return html! { p.aside { "The job was too short to show throughput and latency over time." } };
    }
    let (end, most) = points().fold((0.0, 0.0), |most, it| (it.0.max(most.0), it.1.max(most.1)));
    let x_ticks = chart::linear_ticks(end, 1.0, |seconds| format!("{seconds} s"));
    let y_ticks = chart::byte_ticks(most, "/s");
    chart::lines("Throughput over time", &x_ticks, &y_ticks, &lines)
}

fn latency_over_time(row: &Row) -> Markup {
    let mean = |it: &Sample| (it.total_latency / f64::from(it.latencies)).max(1.0).log10();
    let lines = timelines(row, |it| (it.latencies > 0).then(|| mean(it)));
    let times = lines.iter().flat_map(|line| &line.points).map(|point| point.0);
    let Some(end) = times.reduce(f64::max) else { return html! {} };
    let x_ticks = chart::linear_ticks(end, 1.0, |seconds| format!("{seconds} s"));
    latency_chart("Mean latency over time", &x_ticks, &lines)
}

fn latency_by_percentile(row: &Row) -> Markup {
    // Each further nine takes the same width.
    let x = |percent: f64| -(1.0 - percent / 100.0).log10();
    let lines = lines_of(row, |figures| {
        let points = PERCENTILES.into_iter().zip(figures.latencies);
        points.map(|(percent, nanos)| (x(percent), nanos.max(1.0).log10())).collect()
    });
    let x_ticks =
        Vec::from([0.0, 50.0, 90.0, 99.0, 99.9, 99.99].map(|it| (x(it), format!("p{it}"))));
    latency_chart("Latency by percentile", &x_ticks, &lines)
}

/// The lines' heights are the logarithms of nanoseconds.
fn latency_chart(title: &str, x_ticks: &Ticks, lines: &[Line]) -> Markup {
    let values = || lines.iter().flat_map(|line| &line.points).map(|point| point.1);
    let (least, most) = (values().fold(f64::MAX, f64::min), values().fold(0.0, f64::max));
    let label = |nanos: f64| format!("{:?}", Duration::from_nanos(nanos.round() as u64));
    chart::lines(title, x_ticks, &chart::decade_ticks(least, most, label), lines)
}
