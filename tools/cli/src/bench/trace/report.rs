//! The figures of a trace's replays: as a table, as JSON and as a page.

use blockyard::StorageLevel;
use maud::{Markup, html};
use serde_json::{Value, json};

use super::{Replays, Run};
use crate::bench::compare::chart::{self, Line};
use crate::bench::compare::html::document;
use crate::output::{count, printable, table};
use crate::size::show;

const HEADER: [&str; 7] =
    ["memory", "disk", "hits", "from memory", "byte hits", "written", "per byte missed"];

impl Run {
    fn hit_ratio(&self) -> f64 {
        self.stats.hit_ratio().unwrap_or(0.0)
    }

    fn written_bytes(&self) -> u64 {
        self.stats.dirs.iter().map(|dir| dir.usage.written_bytes).sum()
    }

    fn writes_per_miss(&self) -> f64 {
        self.written_bytes() as f64 / self.missed_bytes.max(1) as f64
    }

    fn errors(&self) -> u64 {
        self.stats.shards.iter().map(|shard| shard.errors).sum()
    }
}

impl Replays {
    pub fn text(&self) -> String {
        let rows = self.runs.iter().map(|run| self.row(run));
        let parts = [self.describe(), table(HEADER, rows)].into_iter().chain(self.warning());
        Vec::from_iter(parts).join("\n\n")
    }

    pub fn json(&self) -> Value {
        let run = |run: &Run| {
            json!({
                "memory": run.memory,
                "disk": run.disk,
                "hit_ratio": run.hit_ratio(),
                "memory_hit_ratio": self.memory_hit_ratio(run),
                "byte_hit_ratio": self.byte_hit_ratio(run),
                "missed_bytes": run.missed_bytes,
                "written_bytes": run.written_bytes(),
                "errors": run.errors(),
            })
        };
        json!({
            "trace": self.name,
            "level": self.level_name(),
            "requests": self.trace.requests.len(),
            "keys": self.trace.keys,
            "footprint_bytes": self.trace.footprint,
            "runs": Value::from_iter(self.runs.iter().map(run)),
        })
    }

    pub fn page(&self) -> String {
        let percent = |it| format!("{it}%");
        let body = html! {
            p { (self.describe()) }
            @if let Some(warning) = self.warning() { p.warning { (warning) } }
            .scrolls { table {
                tr { @for label in HEADER { th { (label) } } }
                @for run in &self.runs { tr { @for cell in self.row(run) { td { (cell) } } } }
            } }
            .charts {
                (self.curve("Hits by capacity", |run| 100.0 * run.hit_ratio(), percent))
                (self.curve("Byte hits by capacity", |run| 100.0 * self.byte_hit_ratio(run), percent))
                @if self.level.uses_disk() {
                    (self.curve("Bytes written per byte missed", Run::writes_per_miss, |it| it.to_string()))
                }
            }
        };
        document("blockyard bench --trace", body)
    }

    fn curve(
        &self,
        title: &str,
        value: impl Fn(&Run) -> f64,
        label: impl Fn(f64) -> String,
    ) -> Markup {
        let capacity = |run: &Run| if self.level.uses_disk() { run.disk } else { run.memory };
        let points = Vec::from_iter(self.runs.iter().map(|run| (capacity(run) as f64, value(run))));
        let (end, most) =
            points.iter().fold((0.0, 0.0), |most, it| (it.0.max(most.0), it.1.max(most.1)));
        let (x_ticks, y_ticks) =
            (chart::byte_ticks(end, ""), chart::linear_ticks(most, 1.0, label));
        chart::lines(title, &x_ticks, &y_ticks, &[Line { class: "ours", points }])
    }

    fn describe(&self) -> String {
        format!(
            "blockyard replayed {} at the level {}: {} for {}, which take {}.",
            printable(&self.name),
            self.level_name(),
            count(self.trace.requests.len() as u64, "request"),
            count(self.trace.keys as u64, "key"),
            show(self.trace.footprint),
        )
    }

    fn warning(&self) -> Option<String> {
        let errors = Some(self.runs.iter().map(Run::errors).sum()).filter(|&errors| errors > 0)?;
        Some(format!(
            "{} could not be stored or read: too large, or the disk failed.",
            count(errors, "block")
        ))
    }

    fn level_name(&self) -> &str {
        match self.level {
            StorageLevel::MemoryOnly => "memory_only",
            StorageLevel::DiskOnly => "disk_only",
            _ => "memory_and_disk",
        }
    }

    fn row(&self, run: &Run) -> [String; 7] {
        let percent = |ratio: f64| format!("{:.2}%", 100.0 * ratio);
        let size = |bytes| if bytes == 0 { "-".to_owned() } else { show(bytes) };
        [
            size(run.memory),
            size(run.disk),
            percent(run.hit_ratio()),
            percent(self.memory_hit_ratio(run)),
            percent(self.byte_hit_ratio(run)),
            show(run.written_bytes()),
            format!("{:.2}", run.writes_per_miss()),
        ]
    }

    fn memory_hit_ratio(&self, run: &Run) -> f64 {
        run.stats.memory_hits as f64 / self.trace.requests.len() as f64
    }

    fn byte_hit_ratio(&self, run: &Run) -> f64 {
        (self.trace.bytes() - run.missed_bytes) as f64 / self.trace.bytes().max(1) as f64
    }
}
