//! What an engine publishes through the `metrics` facade.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use blockyard::StorageLevel::{DiskOnly, MemoryOnly};
use metrics::{Counter, Gauge, Histogram, HistogramFn, Key, KeyName, Metadata, SharedString, Unit};

use crate::support::{Sandbox, ids_on, open, wait_until};

/// Each series by its name and labels. Of a histogram it keeps the number of samples.
struct Series(Mutex<BTreeMap<String, Arc<AtomicU64>>>);

static SERIES: Series = Series(Mutex::new(BTreeMap::new()));

struct Samples(Arc<AtomicU64>);

impl Series {
    fn cell(&self, key: &Key) -> Arc<AtomicU64> {
        let labels = key.labels().map(|label| format!(" {}={}", label.key(), label.value()));
        let name = format!("{}{}", key.name(), String::from_iter(labels));
        self.0.lock().unwrap().entry(name).or_default().clone()
    }

    fn get(&self, name: &str) -> u64 {
        self.0.lock().unwrap()[name].load(Ordering::Relaxed)
    }
}

impl metrics::Recorder for Series {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.cell(key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.cell(key))
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::from_arc(Arc::new(Samples(self.cell(key))))
    }
}

impl HistogramFn for Samples {
    fn record(&self, _: f64) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

#[test]
fn the_recorder_sees_the_work_while_it_runs_at_its_end_and_across_a_reopen() {
    metrics::set_global_recorder(&SERIES).ok().unwrap();
    let of_shard = |name: &str| SERIES.get(&format!("blockyard_{name} store=a__b shard=1"));
    let sandbox = Sandbox::new();
    let config = sandbox.persistent().metrics("a\"\nb");

    let engine = open(config.clone());
    assert_eq!(of_shard("memory_hits_total"), 0);
    let ids = Vec::from_iter(ids_on(&engine, 1).take(3));
    engine.put(&ids[0], "bytes", MemoryOnly).unwrap();
    engine.put(&ids[1], "more bytes", DiskOnly).unwrap();
    engine.get_many(&ids);
    wait_until(|| of_shard("get_seconds") == 1);
    engine.stop().unwrap();

    let engine = open(config);
    engine.get_many(&ids);
    engine.stop().unwrap();
    let names =
        ["memory_hits_total", "disk_hits_total", "misses_total", "get_seconds", "put_seconds"];
    assert_eq!(names.map(of_shard), [1, 2, 3, 2, 2]);
    assert_eq!(f64::from_bits(of_shard("disk_bytes")), 10.0);
    let dir = sandbox.path().display();
    assert_eq!(SERIES.get(&format!("blockyard_dir_hits_total store=a__b dir={dir}")), 2);
}
